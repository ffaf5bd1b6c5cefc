// Greedy decoding with ONNX Runtime alone, from token ids to token ids, for any kvport file with a cache.
// Usage: node greedy.mjs model.onnx NEW_TOKENS ID...
import { InferenceSession, Tensor } from "onnxruntime-node";

const ARRAYS = { float32: Float32Array, float64: Float64Array, float16: Uint16Array, int8: Int8Array, int64: BigInt64Array };
const [path, count, ...prompt] = process.argv.slice(2);
const session = await InferenceSession.create(path);
const row = (numbers) => new Tensor("int64", BigInt64Array.from(numbers, BigInt), [1, numbers.length]);

// A KV cache starts with length 0, and state of a fixed size as zeros.
const states = session.inputMetadata.filter(({ name }) => name.startsWith("past"));
const feed = {};
for (const { name, type, shape } of states) {
  const sizes = [1, ...shape.slice(1).map((size) => (typeof size === "number" ? size : 0))];
  feed[name] = new Tensor(type, new ARRAYS[type](sizes.reduce((a, b) => a * b)), sizes);
}
if (session.inputNames.includes("logits_to_keep")) feed.logits_to_keep = new Tensor("int64", [1n], [1]);

const tokens = prompt.map(Number);
let cached = 0;
for (let step = 0; step < Number(count); step++) {
  feed.input_ids = row(tokens.slice(cached));
  feed.position_ids = row([...tokens.keys()].slice(cached));
  feed.attention_mask = row(tokens.map(() => 1));
  const outputs = await session.run(feed);
  states.forEach(({ name }, index) => (feed[name] = outputs[session.outputNames[index + 1]]));
  cached = tokens.length;
  const logits = outputs.logits.data.slice(-outputs.logits.dims[2]);
  tokens.push(logits.reduce((best, logit, id) => (logit > logits[best] ? id : best), 0));
}
console.log(tokens.slice(prompt.length).join(" "));
