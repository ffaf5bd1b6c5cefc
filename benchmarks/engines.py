"""Each engine behind one interface: read a prompt, then step greedily. Each imports only what it needs."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, Protocol

import numpy as np

THREADS = 2
CONTEXT = 1024
"""llama.cpp sets aside its cache when it loads a model, for this many tokens unless it is told of more."""


class Engine(Protocol):
    def tokens(self, prompt: list[int], count: int) -> Iterator[int]:
        """Greedy, past any end token, and with nothing kept from an earlier call."""

    def logits(self, ids: list[int]) -> np.ndarray: ...


class Kvport:
    def __init__(self, path: Path, **options: str) -> None:
        import kvport

        self.model = kvport.load(path, device="cpu", threads=THREADS, **options)

    def tokens(self, prompt: list[int], count: int) -> Iterator[int]:
        events = self.model.events([prompt], max_new_tokens=count, temperature=0, ignore_eos=True, speculate=False)
        return (event.token_id for event in events if event.token_id is not None)

    def logits(self, ids: list[int]) -> np.ndarray:
        return self.model.logits(ids)


class Unchecked(Kvport):
    """Without the check of the weights, to show what that costs."""

    def __init__(self, path: Path) -> None:
        from kvport.format.model_file import ModelFile

        ModelFile.verify_weights = lambda _: None
        super().__init__(path)


class Genai:
    def __init__(self, path: Path) -> None:
        import onnxruntime_genai

        self._genai = onnxruntime_genai
        config = onnxruntime_genai.Config(str(path))
        config.overlay(f'{{"model": {{"decoder": {{"session_options": {{"intra_op_num_threads": {THREADS}}}}}}}}}')
        self._model = onnxruntime_genai.Model(config)

    def _started(self, prompt: list[int], count: int) -> Any:
        parameters = self._genai.GeneratorParams(self._model)
        length = len(prompt) + count + 1
        parameters.set_search_options(do_sample=False, max_length=length, min_length=length)
        generator = self._genai.Generator(self._model, parameters)
        generator.append_tokens(prompt)
        return generator

    def tokens(self, prompt: list[int], count: int) -> Iterator[int]:
        generator = self._started(prompt, count)
        for _ in range(count):
            generator.generate_next_token()
            yield int(generator.get_next_tokens()[0])

    def logits(self, ids: list[int]) -> np.ndarray:
        return np.array(self._started(ids, 1).get_output("logits")[0])


class LlamaCpp:
    def __init__(self, path: Path, context: int = CONTEXT) -> None:
        import llama_cpp

        self._library, self._path, self._context = llama_cpp, path, context
        self._model = self._open(logits_all=False)

    def _open(self, logits_all: bool) -> Any:
        sizes = {"n_threads": THREADS, "n_threads_batch": THREADS, "n_ctx": self._context}
        return self._library.Llama(str(self._path), logits_all=logits_all, verbose=False, **sizes)

    def tokens(self, prompt: list[int], count: int) -> Iterator[int]:
        self._model.reset()
        for _ in range(count):
            self._model.eval(prompt)
            scores = self._library.llama_get_logits_ith(self._model.ctx, -1)
            prompt = [int(np.ctypeslib.as_array(scores, (self._model.n_vocab(),)).argmax())]
            yield prompt[0]

    def logits(self, ids: list[int]) -> np.ndarray:
        model = self._open(logits_all=True)
        model.eval(ids)
        return np.array(model.scores[: len(ids)])


class Torch:
    """transformers with its cache."""

    cached = True

    def __init__(self, path: Path) -> None:
        import torch
        import transformers

        torch.set_num_threads(THREADS)
        torch.set_grad_enabled(False)
        self._tensor = torch.tensor
        self._model = transformers.AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32)

    def tokens(self, prompt: list[int], count: int) -> Iterator[int]:
        ids, past = list(prompt), None
        for _ in range(count):
            new = self._tensor([ids if past is None else ids[-1:]])
            output = self._model(new, past_key_values=past, use_cache=self.cached, logits_to_keep=1)
            past = output.past_key_values
            ids.append(int(output.logits[0, -1].argmax()))
            yield ids[-1]

    def logits(self, ids: list[int]) -> np.ndarray:
        return self._model(self._tensor([ids]), use_cache=False).logits[0].numpy()


class TorchUncached(Torch):
    """The whole sequence again for every token, with the head on the last position, as sampling scripts run."""

    cached = False


class TorchLstm:
    """Carries its own state."""

    def __init__(self, path: Path) -> None:
        import torch
        from lstm import WordModel

        torch.set_num_threads(THREADS)
        torch.set_grad_enabled(False)
        self._tensor = torch.tensor
        self._model = WordModel().eval()
        self._model.load_state_dict(torch.load(path / "model.pt"))

    def tokens(self, prompt: list[int], count: int) -> Iterator[int]:
        state = None
        for _ in range(count):
            hidden, state = self._model.lstm(self._model.embedding(self._tensor([prompt])), state)
            prompt = [int(self._model.head(hidden[:, -1]).argmax())]
            yield prompt[0]

    def logits(self, ids: list[int]) -> np.ndarray:
        return self._model(self._tensor([ids]))[0].numpy()


ENGINES: dict[str, type[Engine]] = {
    "kvport": Kvport,
    "baseline": Kvport,
    "kvport without its kernels": Kvport,
    "unchecked": Unchecked,
    "torch with its state": TorchLstm,
    "genai": Genai,
    "llama.cpp": LlamaCpp,
    "torch cached": Torch,
    "torch uncached": TorchUncached,
}
