// All text reaches the page as text nodes, so nothing that a model or a user writes is ever markup.

const [log, problem, composer, message, key, send, stop, clear, modelName] =
  ["log", "problem", "composer", "message", "key", "send", "stop", "clear", "model"].map((id) => document.getElementById(id));

let messages = [];
let running = null;  // the AbortController of the answer that is under way

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

function prose(text) {
  // The split leaves each `code` and **bold** at an odd place.
  const parts = text.split(/(`[^`\n]+`|\*\*[^*\n]+\*\*)/).map((part, index) => {
    if (index % 2 === 0) return part;
    return part[0] === "`" ? element("code", "", part.slice(1, -1)) : element("strong", "", part.slice(2, -2));
  });
  return element("div", "", ...parts);
}

// A block whose closing fence has not come yet is code all the same.
function formatted(text) {
  const blocks = [];
  let lines = [];
  let fence = null;
  const finish = () => {
    const joined = lines.join("\n");
    if (fence) blocks.push(element("pre", "", element("code", "", joined)));
    else if (joined.trim()) blocks.push(prose(joined.replace(/^\n+/, "").trimEnd()));
    lines = [];
  };
  for (const line of text.split("\n")) {
    const [, marks, language] = line.match(/^\s*(`{3,})([^`]*)$/) ?? [];
    if (marks && (!fence || (marks.length >= fence.length && !language.trim()))) {
      finish();
      fence = fence ? null : marks;
    } else {
      lines.push(line);
    }
  }
  finish();
  return blocks;
}

function complain(text) {
  problem.textContent = text;
  problem.hidden = !text;
}

async function ask(path, options = {}) {
  const headers = {"content-type": "application/json", authorization: `Bearer ${key.value}`};
  const response = await fetch(path, {...options, headers});
  if (response.status === 401) key.hidden = false;
  if (!response.ok) throw new Error((await response.json()).error.message);
  return response;
}

async function* chunks(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (;;) {
    const {value, done} = await reader.read();
    if (done) throw new Error("the server broke off");
    const events = (rest + value).split("\n\n");
    rest = events.pop();
    for (const event of events) {
      if (event === "data: [DONE]") return;
      if (!event.startsWith("data: ")) continue;
      const chunk = JSON.parse(event.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
}

class AnswerView {
  message = {role: "assistant", content: "", reasoning_content: ""};
  #thought = element("div", "");
  #thinking = element("details", "", element("summary", "", "Thinking"), this.#thought);
  #text = element("div", "text");
  #footer = element("footer", "");
  #firstTime = null;
  #isDue = false;
  #notes = [];
  article = element("article", "assistant", this.#thinking, this.#text, this.#footer);

  constructor() {
    this.#draw();
  }

  take({choices: [choice], usage}) {
    for (const field of ["content", "reasoning_content"]) this.message[field] += choice?.delta[field] ?? "";
    this.#firstTime ??= performance.now();
    if (choice?.finish_reason === "length") this.note("the context is full");
    if (usage) {
      const tokens = usage.completion_tokens;
      const seconds = (performance.now() - this.#firstTime) / 1000;
      this.note(`${tokens} tokens`);
      if (tokens > 1 && seconds > 0) this.note(`${((tokens - 1) / seconds).toFixed(1)} tokens/s`);
    }
    this.#drawSoon();
  }

  note(text) {
    this.#notes.push(text);
    this.#drawSoon();
  }

  #drawSoon() {
    if (!this.#isDue) requestAnimationFrame(() => this.#draw());
    this.#isDue = true;
  }

  #draw() {
    this.#isDue = false;
    const follows = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
    this.#thinking.hidden = !this.message.reasoning_content;
    this.#thought.textContent = this.message.reasoning_content;
    this.#text.replaceChildren(...formatted(this.message.content));
    this.#footer.textContent = this.#notes.join(", ");
    if (follows) log.scrollTop = log.scrollHeight;
  }
}

function setRunning(controller) {
  running = controller;
  send.hidden = Boolean(running);
  stop.hidden = !running;
}

async function converse(text) {
  const history = messages;  // "New chat" may replace it meanwhile
  const question = {role: "user", content: text};
  const shown = element("article", "user", text);
  const answer = new AnswerView();
  log.append(shown, answer.article);
  log.scrollTop = log.scrollHeight;
  message.value = "";
  complain("");
  setRunning(new AbortController());
  const body = {
    model: modelName.textContent,
    messages: [...history, question],
    stream: true,
    stream_options: {include_usage: true},
  };
  try {
    const options = {method: "POST", body: JSON.stringify(body), signal: running.signal};
    for await (const chunk of chunks(await ask("v1/chat/completions", options))) answer.take(chunk);
  } catch (error) {
    if (error.name === "AbortError") answer.note("stopped");
    else complain(error.message);
    if (!answer.message.content && !answer.message.reasoning_content) {
      // Nothing came of it, so the question goes back to where it can be changed.
      shown.remove();
      answer.article.remove();
      message.value ||= text;
      return;
    }
  } finally {
    setRunning(null);
    message.focus();
  }
  history.push(question, answer.message);
}

async function showModel() {
  try {
    modelName.textContent = (await (await ask("v1/models")).json()).data[0].id;
    complain("");
  } catch (error) {
    complain(error.message);
  }
}

composer.addEventListener("submit", (event) => {
  event.preventDefault();
  if (!running && message.value.trim()) converse(message.value);
});
message.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  composer.requestSubmit();
});
stop.addEventListener("click", () => running.abort());
clear.addEventListener("click", () => {
  running?.abort();
  messages = [];
  log.replaceChildren();
  complain("");
  message.focus();
});
key.addEventListener("change", showModel);
showModel();
