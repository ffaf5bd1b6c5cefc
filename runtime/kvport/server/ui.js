// Prompts and output reach the page only as text nodes.
const element = (id) => document.getElementById(id);
let running = null;

function report(text, isError = false) {
  element("status").textContent = text;
  element("status").classList.toggle("error", isError);
}

function send(prompt, isChat, signal) {
  const body = isChat ? { messages: [{ role: "user", content: prompt }] } : { prompt };
  for (const name of ["max_tokens", "temperature", "seed"]) {
    if (element(name).value !== "") body[name] = Number(element(name).value);
  }
  const headers = { "Content-Type": "application/json" };
  if (element("key").value) headers.Authorization = `Bearer ${element("key").value}`;
  return fetch(isChat ? "v1/chat/completions" : "v1/completions", {
    method: "POST",
    body: JSON.stringify({ ...body, stream: true, stream_options: { include_usage: true } }),
    headers,
    signal,
  });
}

async function* chunks(response) {
  if (!response.ok) throw new Error((await response.json()).error.message);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const frames = (unfinished + read.value).split("\n\n");
    unfinished = frames.pop();
    for (const frame of frames) {
      if (frame === "data: [DONE]") return;
      const chunk = JSON.parse(frame.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
  throw new Error("The connection closed early.");
}

async function generate(signal) {
  const prompt = element("prompt").value;
  const isChat = element("chat").checked;
  element("echo").textContent = isChat ? "" : prompt;
  element("completion").textContent = "";
  report("Generating…");
  const started = performance.now();
  for await (const { choices, usage } of chunks(await send(prompt, isChat, signal))) {
    for (const choice of choices) element("completion").append(choice.text ?? choice.delta.content);
    if (usage) report(`${usage.completion_tokens} tokens in ${((performance.now() - started) / 1000).toFixed(2)} s`);
  }
}

function setRunning(controller) {
  running = controller;
  element("generate").disabled = running !== null;
  element("stop").disabled = running === null;
}

element("form").addEventListener("submit", async (event) => {
  event.preventDefault();
  if (running) return;
  setRunning(new AbortController());
  try {
    await generate(running.signal);
  } catch (error) {
    if (running.signal.aborted) report("Stopped");
    else report(error.message, true);
  }
  setRunning(null);
});
element("stop").addEventListener("click", () => running?.abort());
element("prompt").addEventListener("keydown", (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) element("form").requestSubmit();
});

element("model").textContent = (await (await fetch("health")).json()).model;
