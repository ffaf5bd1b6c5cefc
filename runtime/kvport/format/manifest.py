"""Defines the manifest: the facts that an exported file carries about itself."""

import math
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt

from kvport.kernels import OPERATORS

Precision = Literal["fp32", "fp16", "int8", "int4"]

MAX_CONTEXT = 1 << 24
MAX_VOCABULARY = 1 << 24
_VALUE_BYTES = {"float64": 8, "float32": 4, "float16": 2, "int8": 1, "int64": 8}


class Frozen(BaseModel):
    """An immutable record. Unknown fields are skipped, so that adding one needs no new format version."""

    model_config = ConfigDict(frozen=True, extra="ignore", defer_build=True)


class Findings(Frozen):
    """What running the original module showed about how its logits depend on the input."""

    causal: bool
    length_independent: bool
    row_independent: bool

    @property
    def incremental(self) -> bool:
        """Whether a position's logits stay the same whatever follows, as padding, speculation and scoring need."""
        return self.causal and self.length_independent


class State(Frozen):
    """A tensor that a sequence carries from one forward pass to the next.

    A growing one, such as attention's keys, is [batch, heads, length, width], with an entry for each position. A window
    (the last few positions) and a recurrent one (what a scan carries) are [batch, *shape], and start as zeros.
    """

    input: str
    output: str
    kind: Literal["growing", "window", "recurrent"] = "growing"
    heads: PositiveInt = 1
    width: PositiveInt = 1
    shape: tuple[PositiveInt, ...] = ()
    dtype: Literal["float64", "float32", "float16", "int8", "int64"] = "float32"
    in_place: bool = False
    """Whether a fixed-size past and its present may be one buffer, as a growing state's always may."""
    origin: str | None = None
    """The line of the model's code that needs it."""

    @property
    def grows(self) -> bool:
        """Whether it has an entry for each position."""
        return self.kind == "growing"

    @property
    def size(self) -> int:
        """How many values it has: for each position if it grows, and otherwise in all."""
        return self.heads * self.width if self.grows else math.prod(self.shape)

    def nbytes(self, length: int) -> int:
        """Return its size for one sequence of `length` tokens."""
        return self.size * (length if self.grows else 1) * _VALUE_BYTES[self.dtype]


class SelfTest(Frozen):
    """The best candidates after `token_ids`, as the verified file scored them."""

    token_ids: list[int]
    top_ids: list[int]
    top_logits: list[float]
    tolerance: float


class Quality(Frozen):
    """How far the file's predictions lie from the original's."""

    kl: float
    top1_agreement: float
    perplexity: float
    original_perplexity: float
    tokens: int


class Parity(Frozen):
    """The largest error of a log-probability over all that was verified, in units of the logits' spread."""

    error: float
    tolerance: float
    verified_length: int


class ExternalData(Frozen):
    """The file beside the model that holds its weights, when they pass protobuf's 2 GB."""

    name: str = Field(pattern=r"^[^/\\:\x00]+_data$")
    size: int
    sha256: str


class StoredTensor(Frozen):
    """Where a weight's bytes lie in the file. `type` is ONNX's number for its element type."""

    name: str
    type: NonNegativeInt
    shape: list[NonNegativeInt]
    offset: NonNegativeInt
    length: NonNegativeInt


class PackedMatrix(Frozen):
    """How a quantized weight is stored: codes of `bits` bits, with one scale for each `block` of them."""

    bits: int
    block: int
    rows: int
    columns: int


class Facts(Frozen):
    """What the file and the report of its export both say."""

    source: str
    family: str
    parameters: int
    precision: Precision = "fp32"
    context_length: int = Field(gt=0, le=MAX_CONTEXT)
    vocab_size: int = Field(gt=0, le=MAX_VOCABULARY)
    """The ids that may be fed or sampled. The graph's logits may be wider."""
    cache: Literal["kv", "state", "none"]
    """`kv` is a KV cache alone, and `state` is a cache that has any other state."""
    cache_reason: str | None = None
    states: list[State] = Field(default=[], repr=False)
    unbounded: bool = False
    """Whether no position is too high and no state grows, so a sequence may go on past `context_length`."""
    fixed_window: bool = False
    """Whether the graph takes exactly `context_length` ids, padded on the right."""
    batched: bool = True
    """Whether several sequences may share a pass."""
    findings: Findings
    fused: dict[str, int] = {}
    parity: Parity | None = None
    """That of the float32 graph, before any quantization."""
    quality: Quality | None = None
    max_kl: float = 0.01
    notes: list[str] = []
    evidence: list[str] = []
    """The evidence for each choice that was made in loading the model: its settings, call, output and tokenizer."""
    proven: list[str] = []
    """What holds on every input, since the export showed it from the model's code."""
    assumed: list[str] = []
    """What the export could only try on some inputs."""

    @property
    def cached(self) -> bool:
        """Whether the file has a cache of any kind."""
        return self.cache != "none"

    @property
    def can_speculate(self) -> bool:
        """Whether chunked prefill, speculative decoding and prefix caching all leave the logits unchanged."""
        return self.cached and self.findings.incremental

    @property
    def max_length(self) -> float:
        """The most tokens that a cache can hold of one sequence."""
        return math.inf if self.unbounded else self.context_length

    @property
    def has_fixed_state(self) -> bool:
        """Whether it has a window or a recurrent state, which can be trimmed only to a saved copy."""
        return not all(state.grows for state in self.states)

    def state_bytes(self, length: int) -> int:
        """Return the size of one sequence's cache when it holds `length` tokens."""
        return sum(state.nbytes(length) for state in self.states)


class Manifest(Facts):
    """Everything that the runtime needs beside the graph. This is `model.info`."""

    tokenizer: dict[str, Any] = Field(repr=False)
    chat_template: str | None = Field(default=None, repr=False)
    special_tokens: dict[str, str] = {}
    """What a chat template calls `bos_token`, `eos_token` and so on."""
    start_ids: list[int] = []
    """What an empty prompt becomes."""
    eos_ids: list[int] = []
    defaults: dict[str, Any] = {}
    """Values for the sampling settings that a caller leaves out."""

    operators: list[str] = []
    batch_invariant: bool = False
    """Whether, with kvport's CPU kernels, a token's logits are the same to the last bit in any pass."""
    activations: Literal["float32", "float16"] = "float32"
    oldest_runtime: dict[str, Annotated[str, Field(pattern=r"^\d{1,4}\.\d{1,4}$")]] = {}
    """The oldest ONNX Runtime for each provider. The CPU's also holds for those that are not named."""
    cuda_capability: NonNegativeInt = 0
    """The lowest CUDA compute capability whose kernels compute this file, such as 80."""
    packed: dict[str, PackedMatrix] = Field(default={}, repr=False)
    weights: list[StoredTensor] = Field(default=[], repr=False)
    external_data: ExternalData | None = None
    weights_hash: str | None = None
    """XXH3-128 of the weights, which is quick enough to check on every load."""
    self_test: SelfTest | None = None

    @property
    def calls_own_kernels(self) -> bool:
        """Whether the graph has operators that kvport's library of CPU kernels computes faster."""
        return not set(OPERATORS).isdisjoint(self.operators)
