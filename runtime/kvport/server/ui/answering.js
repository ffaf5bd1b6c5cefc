// Getting the model's answer to one exchange of a conversation.

import { Problem, countTokens, stream } from "./api.js";
import { element } from "./dom.js";

const RETRY_PAUSE = 1000; // Milliseconds, while the server's queue is full.

// Fills in the exchange, and calls `changed` whenever it has. Returns a line about the finished answer.
export async function answer(conversation, exchange, model, signal, changed) {
  const earlier = conversation.exchanges.slice(0, conversation.exchanges.indexOf(exchange));
  noteModel(exchange, earlier, model);
  if (conversation.isChat && !model.chat) throw new Problem(`${model.id} has no chat template, so it cannot go on with a chat. Start a new text.`);
  // A prompt that got no answer stays on the page, and is not sent again.
  const history = conversation.isChat ? earlier.filter((one) => one.answer || one.state === "finished") : [];
  const [path, body] = conversation.isChat
    ? ["v1/chat/completions", { messages: messagesOf(history, exchange.prompt), separate_reasoning: true }]
    : ["v1/completions", { prompt: exchange.prompt }];
  for (;;) {
    try {
      return await receive(stream(path, body, signal), exchange, model, changed);
    } catch (error) {
      if (error.code === "context_length_exceeded") throw await tooLong(history, exchange.prompt, model, conversation.isChat);
      if (error.code !== "overloaded") throw error;
    }
    exchange.ending = "The server's queue is full. Waiting for a place…";
    changed();
    await new Promise((resolve) => {
      setTimeout(resolve, RETRY_PAUSE);
      signal.onabort = resolve;
    });
  }
}

function messagesOf(history, prompt) {
  const system = element("system").value;
  return [
    ...(system.trim() ? [{ role: "system", content: system }] : []),
    ...history.flatMap((one) => [{ role: "user", content: one.prompt }, { role: "assistant", content: one.answer }]),
    { role: "user", content: prompt },
  ];
}

// Says how the served model differs from an earlier one, or returns nothing if it is the same.
export function modelChange(before, now) {
  if (!before || (before.id === now.id && before.fingerprint === now.fingerprint)) return "";
  return before.id === now.id ? `The server now runs another model, also named ${now.id}.` : `The server now runs ${now.id}, and no longer ${before.id}.`;
}

function noteModel(exchange, earlier, model) {
  exchange.model = { id: model.id, fingerprint: model.fingerprint };
  const change = modelChange(earlier.findLast((one) => one.model)?.model, model);
  if (change) exchange.notes.push(change);
}

async function receive(chunks, exchange, model, changed) {
  const started = performance.now();
  let reason, summary;
  for await (const { choices: [choice], usage } of chunks) {
    exchange.thinking += choice?.delta?.reasoning_content ?? "";
    exchange.answer += choice?.delta?.content ?? choice?.text ?? "";
    reason = choice?.finish_reason ?? reason;
    if (exchange.answer || exchange.thinking) exchange.ending = "";
    if (choice?.notice && !exchange.notes.includes(choice.notice)) exchange.notes.push(choice.notice);
    if (usage) {
      const slid = usage.prompt_tokens <= model.max_model_len && usage.total_tokens > model.max_model_len + 1;
      if (slid) exchange.notes.push("The text outgrew the context during this answer, so the model lost sight of its start.");
      exchange.ending = whyCut(reason, usage, model);
      const seconds = ((performance.now() - started) / 1000).toFixed(2);
      summary = `${usage.completion_tokens} tokens in ${seconds} s. ${exchange.ending || "The model ended its answer."}`;
    }
    changed();
  }
  return summary;
}

function whyCut(reason, usage, model) {
  if (reason !== "length") return "";
  const asked = Number(element("max_tokens").value) === usage.completion_tokens;
  const full = !asked && [0, 1].includes(usage.total_tokens - model.max_model_len);
  return full ? "Cut off: the model's context is full." : "Cut off at the token limit (Max tokens).";
}

// Advises a new chat only where the message would fit in one.
async function tooLong(history, prompt, model, isChat) {
  const limit = `this model's ${model.max_model_len.toLocaleString("en")} tokens`;
  const alone = history.length ? await countTokens(messagesOf([], prompt)).catch(() => Infinity) : Infinity;
  if (alone < model.max_model_len) return new Problem(`The conversation no longer fits ${limit}. Start a new chat, or edit an earlier message.`);
  if (isChat && element("system").value.trim()) return new Problem(`This message and the system message do not fit ${limit}. Shorten one of them.`);
  return new Problem(`This ${isChat ? "message" : "prompt"} does not fit ${limit}. Shorten it with Edit.`);
}
