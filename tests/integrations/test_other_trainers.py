"""`Seq2SeqTrainer` and sentence-transformers' trainer under `adapt`, against the stock ones in one process."""

import functools
from unittest import mock

import parity
import pytest
import torch
import transformers
import words
import zoo
from commands import as_under_torchrun
from parity import BOTH, assert_close

import tpcompile
from tpcompile.passes.tokens import compact
from tpcompile.runtime.call.model import runtime_of

pytestmark = pytest.mark.wide
ROWS = 4
OPTIONS = {"max_steps": 2, "learning_rate": 1e-2, "adam_epsilon": 1e-3, "use_cpu": True, "disable_tqdm": True}


def _arguments(kind, folder, rows, **options):
    sizes = {"per_device_train_batch_size": rows, "per_device_eval_batch_size": rows}
    return kind(str(folder), save_steps=1, **OPTIONS | sizes | options)


def _translated(adapt, folder, rows, resume):
    torch.manual_seed(0)
    model = parity.randomized(zoo.build("t5", layers=1))
    ids = torch.randint(3, 99, (11, 2, 5), generator=torch.Generator().manual_seed(0))
    data = [{"input_ids": source, "labels": target} for source, target in ids]
    options = {"predict_with_generate": True, "generation_max_length": 4}
    arguments = _arguments(transformers.Seq2SeqTrainingArguments, folder, rows, **options)
    trainer = adapt(transformers.Seq2SeqTrainer)(model, arguments, train_dataset=data[:8])
    trainer.train(resume)
    return model, trainer.predict(data[4:]).predictions.flatten().tolist()


def _embedded(loss, adapt, folder, rows, resume):
    import sentence_transformers as library
    from sentence_transformers.sentence_transformer import evaluation, losses

    model = library.SentenceTransformer(str(folder.parent / "encoder"), device="cpu")
    pairs = words.dataset(["anchor", "positive"], 8, longest=40)
    evaluator = evaluation.EmbeddingSimilarityEvaluator(list(pairs["anchor"]), list(pairs["positive"]), [*range(8)])
    trainer = adapt(library.SentenceTransformerTrainer)(
        model,
        _arguments(library.SentenceTransformerTrainingArguments, folder, rows),
        train_dataset=pairs,
        loss=getattr(losses, loss)(model, gather_across_devices=True),
        evaluator=evaluator,
    )
    with mock.patch.object(compact, "_Rewrite", wraps=compact._Rewrite) as rewrite:
        trainer.train(resume)
    if not resume:  # in the last step's batch, one rank's rows are about equally long
        assert rewrite.called == (runtime_of(model) is not None), "padding is skipped"
    similarity = trainer.evaluate()["eval_pearson_cosine"]
    trainer.save_model(str(folder / "final"))
    vector = library.SentenceTransformer(str(folder / "final"), device="cpu").encode("w5 w6 w7")
    return model, [similarity, *vector.tolist()]


RUNS = {
    "seq2seq": _translated,
    "negatives": functools.partial(_embedded, "MultipleNegativesRankingLoss"),
    "cached-negatives": functools.partial(_embedded, "CachedMultipleNegativesRankingLoss"),
}


def _ours(mesh, run, folder, results, weights):
    adapt = functools.partial(tpcompile.hf.adapt, mesh=mesh, backend="eager")
    for resume in (None, str(folder / "checkpoint-1")):
        with as_under_torchrun():
            model, ours = RUNS[run](adapt, folder, ROWS // mesh["dp"].size(), resume)
        assert ours == pytest.approx(results, rel=1e-3, abs=1e-4), (ours, results)
        for key, value in tpcompile.full_state_dict(model).items():
            assert_close(value, torch.from_numpy(weights[key]), key, 1e-4)
    largest = max(model.parameters(), key=torch.numel)
    assert largest.piece.numel() < 0.6 * largest.numel()


@pytest.mark.parametrize("run", RUNS)
def test_results_weights_and_a_resumed_run_equal_the_stock_trainers(ranks, run, tmp_path):
    torch.manual_seed(0)
    parity.randomized(transformers.BertModel(zoo.build("bert", layers=1).config)).save_pretrained(tmp_path / "encoder")
    words.tokenizer().save_pretrained(tmp_path / "encoder")
    model, results = RUNS[run](lambda cls: cls, tmp_path / "stock", ROWS, None)
    weights = {key: value.numpy() for key, value in model.state_dict().items()}
    ranks.run(_ours, BOTH, run, tmp_path / "ours", results, weights)
