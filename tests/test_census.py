import census
import shrunk


def test_census_splits_a_hybrid_and_resumes(two_ranks, tmp_path):
    first = census.take(two_ranks, tmp_path / "census", ["lfm2"])
    assert first["lfm2"]["outcome"] == "split" and first["lfm2"]["work"] < 0.6 and first["lfm2"]["files"] == "same"
    assert census.take(None, tmp_path / "census", ["lfm2"]) == first
    assert len(shrunk.architectures()) > 200


def test_padded_census_skips_tokens(two_ranks, tmp_path):
    assert census.take(two_ranks, tmp_path / "census", ["qwen2"], is_padded=True)["qwen2"]["outcome"] == "skips"
