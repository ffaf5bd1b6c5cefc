"""The facts that an exported file carries about itself."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt

Precision = Literal["fp32", "fp16", "int8", "int4"]

MAX_CONTEXT = 1 << 24
MAX_VOCABULARY = 1 << 24


class Record(BaseModel):
    """Immutable. Unknown fields are skipped, so that adding one needs no new format version."""

    model_config = ConfigDict(frozen=True, extra="ignore")


class Findings(Record):
    """What running the original module showed."""

    causal: bool
    length_independent: bool
    row_independent: bool

    @property
    def incremental(self) -> bool:
        """A position's logits stay the same whatever follows it, as padding, speculation and token scores need."""
        return self.causal and self.length_independent


class State(Record):
    """A tensor carried between steps, shaped [batch, heads, length, width]."""

    input: str
    output: str
    heads: int = Field(gt=0)
    width: int = Field(gt=0)
    dtype: Literal["float32", "float16"] = "float32"


class SelfTest(Record):
    """The best candidates after `token_ids`, as the verified file scored them."""

    token_ids: list[int]
    top_ids: list[int]
    top_logits: list[float]
    tolerance: float


class Quality(Record):
    """How far the file's predictions lie from the original's."""

    kl: float
    top1_agreement: float
    perplexity: float
    original_perplexity: float
    tokens: int


class Parity(Record):
    """The largest logit error, as a share of the largest logit, over all that was verified."""

    error: float
    tolerance: float
    verified_length: int


class ExternalData(Record):
    """The file beside the model that holds its weights, when they pass protobuf's 2 GB."""

    name: str = Field(pattern=r"^[^/\\:\x00]+_data$")
    size: int
    sha256: str


class StoredTensor(Record):
    """Where a weight's bytes lie in the file. `type` is ONNX's number for its element type."""

    name: str
    type: NonNegativeInt
    shape: list[NonNegativeInt]
    offset: NonNegativeInt
    length: NonNegativeInt


class PackedMatrix(Record):
    bits: int
    block: int
    rows: int
    columns: int


class Facts(Record):
    """What the file and the report of its export both say."""

    source: str
    family: str
    parameters: int
    precision: Precision = "fp32"
    context_length: int = Field(gt=0, le=MAX_CONTEXT)
    vocab_size: int = Field(gt=0, le=MAX_VOCABULARY)
    """The ids that may be fed or sampled. The graph's logits may be wider."""
    cache: Literal["kv", "none"]
    cache_reason: str | None = None
    fixed_window: bool = False
    """The graph takes exactly `context_length` ids, padded on the right."""
    batched: bool = True
    """Several rows may share a pass."""
    findings: Findings
    fused: dict[str, int] = {}
    parity: Parity | None = None
    """Of the float32 graph, before any quantization."""
    quality: Quality | None = None
    max_kl: float = 0.01
    notes: list[str] = []


class Manifest(Facts):
    """Everything that the runtime needs beside the graph. This is `model.info`."""

    states: list[State] = []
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
    activations: Literal["float32", "float16"] = "float32"
    packed: dict[str, PackedMatrix] = Field(default={}, repr=False)
    weights: list[StoredTensor] = Field(default=[], repr=False)
    external_data: ExternalData | None = None
    self_test: SelfTest | None = None
