"""What TRL uses of vLLM, over a dense model that holds only the weights it was sent. It runs on loopback alone.

Like vLLM, an engine seeds the global generators when it starts, takes each request's seed from NumPy's, needs the
job's real ranks, and loses its weights in sleep.
"""

import contextlib
import importlib.machinery
import json
import os
import sys
import threading
import types
from collections import namedtuple
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import numpy as np
import peft
import requests
import safetensors.torch
import torch
import torch.distributed as dist
import transformers

HOST = "127.0.0.1"


class Engine:
    def __init__(self, name):
        self.name, self.model = name, None
        #: The weights that it was sent each time, and for each prompt the completions to give in place of sampling.
        self.loads, self.script = [], None

    def load(self, named):
        self.loads.append({name: tensor.numpy().copy() for name, tensor in named})
        config = transformers.AutoConfig.from_pretrained(self.name)
        with torch.device("meta"):
            kind = type(transformers.AutoModelForCausalLM.from_config(config))
        state = {name: torch.tensor(values) for name, values in self.loads[-1].items()}
        with _stock_loading():
            self.model, report = kind.from_pretrained(None, config=config, state_dict=state, output_loading_info=True)
        assert not any(report.values()), report

    def load_adapter(self, folder):
        tuned = peft.PeftModel.from_pretrained(transformers.AutoModelForCausalLM.from_pretrained(self.name), folder)
        self.load(tuned.merge_and_unload().state_dict().items())

    @torch.no_grad()
    def complete(self, prompt, max_tokens, temperature, top_k, **others):
        """Return the tokens, their log-probabilities, and the candidates for each."""
        given = self.script and self.script[tuple(prompt)].pop(0)
        generator, tokens, scores, candidates = torch.Generator().manual_seed(np.random.randint(2**62)), [], [], []
        while len(tokens) < max_tokens and self.model.config.eos_token_id not in tokens:
            logits = self.model(torch.tensor([prompt + tokens])).logits[0, -1] / temperature
            logits, ids = logits.topk(top_k or len(logits))
            at = (
                ids.tolist().index(given[len(tokens)])
                if given
                else logits.softmax(0).multinomial(1, generator=generator)
            )
            tokens.append(ids[at].item())
            scores.append(logits.log_softmax(0)[at].item())
            candidates.append(ids.tolist())
        return tokens, scores, candidates


@contextlib.contextmanager
def _stock_loading():
    """The launcher makes `from_pretrained` lazy, which vLLM does not call."""
    ours = vars(transformers.PreTrainedModel)["from_pretrained"]
    transformers.PreTrainedModel.from_pretrained = classmethod(vars(ours.__func__).get("stock", ours.__func__))
    try:
        yield
    finally:
        transformers.PreTrainedModel.from_pretrained = ours


class LLM(Engine):
    def __init__(self, model, tensor_parallel_size, seed, return_sampling_mask=False, **others):
        super().__init__(model)
        place = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        assert (int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])) == place
        self.group = dist.new_subgroups(tensor_parallel_size)[0] if tensor_parallel_size > 1 else None
        self.asleep, self.completed = set(), 0
        transformers.set_seed(seed)
        worker = SimpleNamespace(model_runner=self)
        self.llm_engine = SimpleNamespace(
            model_executor=SimpleNamespace(driver_worker=worker), reset_encoder_cache=lambda: None
        )

    def reload_weights(self, weights_iterator, is_checkpoint_format=True):
        assert "weights" not in self.asleep
        self.load(weights_iterator)

    def reset_prefix_cache(self):
        pass

    def sleep(self, level):
        self.model, self.asleep = None, {"weights", "kv_cache"}

    def wake_up(self, tags):
        self.asleep -= set(tags)

    def generate(self, prompts, sampling_params, use_tqdm):
        assert not self.asleep
        prompts = [each["prompt_token_ids"] for each in prompts]
        results = [self.complete(prompt, **sampling_params) for prompt in prompts]
        self.completed += len(results)
        if self.group is not None:  # each rank of an engine samples, and feeds its own tokens back
            dist.all_gather_object(theirs := [None] * self.group.size(), results, self.group)
            assert all(each == results for each in theirs), "the ranks of an engine sampled other tokens"

        def output(tokens, scores, candidates):
            scored = [{token: SimpleNamespace(logprob=x, rank=1)} for token, x in zip(tokens, scores, strict=True)]
            logprobs = None if sampling_params["logprobs"] is None else scored
            return SimpleNamespace(
                token_ids=tokens, logprobs=logprobs, sampling_mask=SimpleNamespace(token_ids=candidates)
            )

        return [
            SimpleNamespace(prompt_token_ids=prompt, outputs=[output(*result)])
            for prompt, result in zip(prompts, results, strict=True)
        ]


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        answers = {
            "/health": {},
            "/v1/models": {"data": [{"id": "base"}]},
            "/get_world_size": {"world_size": 1},
            "/server_info": {
                "vllm_config": {
                    "weight_transfer_config": {"backend": "nccl"},
                    "lora_config": {"max_lora_rank": 8, "max_loras": 2} if self.server.takes_adapters else None,
                    "parallel_config": {"data_parallel_size": 1},
                    "model_config": {"quantization": None, "logprobs_mode": "processed_logprobs"},
                }
            },
        }
        self._answer(answers[self.path.partition("?")[0]])

    def do_POST(self):
        body, engine, answer = self.rfile.read(int(self.headers["Content-Length"])), self.server.engine, {}
        if self.path == "/weights":  # in place of NCCL
            engine.load(safetensors.torch.load(body).items())
        elif self.path == "/v1/load_lora_adapter":
            engine.load_adapter(json.loads(body)["lora_path"])
        elif self.path == "/v1/completions":
            request = json.loads(body)
            prompts = [prompt for prompt in request.pop("prompt") for _ in range(request["n"])]
            answer["choices"] = [_choice(engine, prompt, request) for prompt in prompts]
        self._answer(answer)

    def _answer(self, value):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(value).encode())

    def log_message(self, *args):
        pass


def _choice(engine, prompt, request):
    tokens, scores, _ = engine.complete(prompt, **request)
    names = [f"token_id:{token}" for token in tokens]
    scored = {"tokens": names, "token_logprobs": scores, "top_logprobs": [None] * len(tokens)}
    return {
        "prompt_token_ids": prompt,
        "token_ids": tokens,
        "logprobs": None if request["logprobs"] is None else scored,
    }


@contextlib.contextmanager
def serving(name, takes_adapters=False):
    """Give the engine of a server, and the arguments of TRL's config that name it."""
    np.random.seed(0)
    with ThreadingHTTPServer((HOST, 0), _Handler) as server:
        server.engine, server.takes_adapters, port = Engine(name), takes_adapters, server.server_port
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server.engine, {"vllm_server_base_url": f"http://{HOST}:{port}", "vllm_group_port": port}
        finally:
            server.shutdown()


def _link(port):
    return SimpleNamespace(port=port, group=SimpleNamespace())


def _send(iterator, group, **others):
    body = safetensors.torch.save({name: tensor.clone() for name, tensor in iterator})
    requests.post(f"http://{HOST}:{group.port}/weights", body).raise_for_status()


class _ToServer:
    """The trainer's side of a transfer. Every process whose `rank` is 0 sends, and the others only iterate."""

    def __init__(self, info, client, source):
        self.info, self.client, self.source = info, client, source
        self.model_update_group = _link(getattr(info, "master_port", None))

    @classmethod
    def trainer_init(cls, info, client, source):
        return cls(info, client, source)

    def send_weights(self):
        if self.info.rank:
            list(self.source.iter_full())
        else:
            _send(self.source.iter_full(), self.model_update_group)


class _InProcess(_ToServer):
    def send_weights(self):
        self.client.reload_weights(self.source.iter_full())


_MODULES = {
    "": {"LLM": LLM, "RequestOutput": None, "SamplingParams": dict},
    ".sampling_params": {"StructuredOutputsParams": dict},
    ".utils.network_utils": {"get_ip": lambda: HOST},
} | {
    f".distributed.weight_transfer.{module}": names
    for module, names in {
        "base": {"ParamMeta": namedtuple("ParamMeta", "name dtype shape"), "WeightSource": object},
        "clients": {"HTTPVLLMWeightSyncClient": lambda url, timeout: url, "LLMWeightSyncClient": lambda llm: llm},
        "nccl_engine": {"NCCLTrainerInitInfo": SimpleNamespace, "NCCLTrainerWeightTransferEngine": _ToServer},
        "inproc_engine": {"InprocTrainerInitInfo": SimpleNamespace, "InprocTrainerWeightTransferEngine": _InProcess},
        "nccl_common": {"trainer_init": lambda info: _link(info["master_port"])},
        "packed_tensor": {"packed_nccl_broadcast_producer": _send},
    }.items()
}


def install(version):
    """Be the package `vllm`, in a process that has not imported TRL's trainers. TRL sends weights by the version."""
    if "vllm" not in sys.modules:
        for path, names in _MODULES.items():
            module = sys.modules[f"vllm{path}"] = types.ModuleType(f"vllm{path}")
            vars(module).update(names, __spec__=importlib.machinery.ModuleSpec(module.__name__, None))
        sys.modules["vllm"].__version__ = "0.36.0"
        from trl.generation import vllm_client, vllm_generation  # noqa: F401

        check = vllm_client.VLLMClient._check_weight_transfer  # which asks for a GPU, for NCCL
        vllm_client.VLLMClient._check_weight_transfer = lambda client, device: check(client, "cuda")
    sys.modules["vllm"].__version__ = version
