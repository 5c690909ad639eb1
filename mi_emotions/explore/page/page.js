// The tab holds the conversation and sends it with each request. Text only ever enters the page as text nodes.
const $ = (id) => document.getElementById(id);
const SVG = "http://www.w3.org/2000/svg", FULL_COLOUR = 4, MAX_FILE_BYTES = 5e6;
const LIMITS = { valence: 12, arousal: 12, strength: 8 };
const MISSING = {
  axes: "Valence and arousal are not stored yet. They give the colours, the path and the sliders.",
  probes: "The probes for single emotions are not stored yet.",
  features: "No SAE is stored yet, so there are no features.",
};
const HINT = "Point at a token, or tab to a message and use the arrow keys, to see its strongest emotions.";
const tab = String(Math.random()), sliders = {};
let about = { probes: [], emotions: [], concepts: {}, missing: [] }, ranges = {}, opened = [], target = null, running = null, rangesAsked = 0;
// A message has the `SENT` fields, and may have a title, tokens, names, values, a reading and the `other` reply. One with
// reasoning or tool calls has `parts`, each of which is shown like a message.
const SENT = ["role", "content", "reasoning_content", "tool_calls", "tool_call_id", "name"];
let chat = JSON.parse(sessionStorage.chat ?? "[]"), tools = JSON.parse(sessionStorage.tools ?? "[]");

function make(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

function shape(tag, attributes, ...children) {
  const node = document.createElementNS(SVG, tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

const signed = (x, digits = 1) => (x < 0 ? "−" : "+") + Math.abs(x).toFixed(digits);
const fixed = (x) => x?.toFixed(2) ?? "–";
const plain = (messages, keys = SENT) => messages.map((message) => Object.fromEntries(keys.map((key) => [key, message[key]])));
const partsOf = (message) => message.parts?.map((part) => ({ ...part, names: message.names, title: message.title })) ?? [message];
const asks = (message) => message.role === "user" || message.role === "tool";
const grade = (name) => about.probes.find((probe) => probe.emotion === name)?.grade ?? "";
const isOfAxes = (name) => name in (about.axes?.points ?? {});

// Requests

function view() {
  const extra = $("extra").value;
  return {
    tab,
    messages: plain(chat),
    tools,
    steer: {
      valence: +sliders.valence.input.value,
      arousal: +sliders.arousal.input.value,
      emotion: extra.startsWith("emotion ") ? extra.slice(8) : null,
      concept: extra.startsWith("concept ") ? extra.slice(8) : null,
      feature: extra === "feature" ? +$("feature").value : null,
      strength: +sliders.strength.input.value,
    },
    coloured_feature: $("colour").value === "feature" ? +$("coloured-feature").value : null,
    compare: $("compare").checked,
    max_tokens: +$("max-tokens").value,
    temperature: +$("temperature").value,
    seed: +$("seed").value,
  };
}

async function* ask(action, more = {}, signal = null) {
  const body = JSON.stringify({ ...view(), ...more });
  const response = await fetch(action, { method: "POST", headers: { "Content-Type": "application/json" }, body, signal });
  if (!response.ok) throw new Error("The server was restarted or has failed. Its terminal has the address and the cause.");
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", part; !(part = await reader.read()).done; ) {
    const lines = (rest + part.value).split("\n");
    rest = lines.pop();
    for (const event of lines.map((line) => JSON.parse(line))) {
      if (event.error) throw new Error(event.error);
      yield event;
    }
  }
}

async function answer(action, more, signal) {
  let last;
  for await (last of ask(action, more, signal));
  return last;
}

const reporting = (work) => async (...given) => {
  $("error").textContent = "";
  try {
    await work(...given);
  } catch (error) {
    const lost = "The server does not answer. The conversation is still here, and can be saved.";
    if (error.name !== "AbortError") $("error").textContent = error instanceof TypeError ? lost : error.message;
  }
};

// Runs one long job, which Stop ends. A job that only reads gives way to the next one.
async function busy(label, work, givesWay = false) {
  running?.abort();
  const own = (running = Object.assign(new AbortController(), { givesWay }));
  $("said").textContent = label;
  showButtons();
  try {
    await work(own.signal);
  } catch (error) {
    if (error.name !== "AbortError") throw error;
  } finally {
    if (running === own) [running, $("said").textContent, $("progress").hidden] = [null, "", true];
    showButtons();
  }
}

const isFree = () => !running || running.givesWay;

function showButtons() {
  for (const control of document.querySelectorAll("#send, #paste, #file, #opened, #coloured-feature, .work")) control.disabled = !isFree();
  $("again").disabled = !isFree() || !chat.some(asks);
  $("clear").disabled = !isFree() || !chat.length;
  $("stop").disabled = isFree();
}

// The conversation

function keep(messages, offered = tools) {
  chat = messages;
  tools = offered;
  showChat();
  showButtons();
  try {
    sessionStorage.chat = JSON.stringify(plain(chat, [...SENT, "title"]));
    sessionStorage.tools = JSON.stringify(tools);
  } catch {
    sessionStorage.removeItem("chat"); // it is too long to survive a reload
  }
}

async function readInto(messages, offered, signal) {
  const { names, turns, notes } = await answer("read", { messages: plain(messages), tools: offered }, signal);
  if (!about.axes && turns.some((turn) => turn.reading)) await refresh(); // another tab has computed them
  messages.forEach((message, at) => Object.assign(message, turns[at], { names }));
  $("notes").textContent = notes.join(" ");
}

async function read(messages = chat, offered = tools) {
  if (!messages.length || !isFree()) return;
  await busy("Reading the conversation…", async (signal) => {
    await readInto(messages, offered, signal);
    keep(messages, offered);
    const other = messages.at(-1).other;
    if (other) await readInto([...messages.slice(0, -1).map((message) => ({ ...message })), other], offered, signal);
    showChat();
  }, messages === chat);
}

// Until the first token comes, nothing in the conversation changes.
async function reply(asked, whenBegun = () => {}) {
  await busy("Writing…", async (signal) => {
    let rows, nodes;
    for await (const event of ask("reply", { messages: plain(asked) }, signal)) {
      if (event.titles) {
        rows = event.titles.map((title) => ({ role: "assistant", content: "", title, tokens: [], values: [], names: event.names }));
        continue;
      }
      if (!nodes) {
        whenBegun();
        keep([...asked, Object.assign(rows.at(-1), { other: rows.at(-2), otherFirst: true })]);
        nodes = $("chat").lastChild.querySelectorAll(".text");
      }
      rows.forEach((row, at) => {
        if (event.values[at] && row.values.length < row.tokens.length) {
          row.values.push(event.values[at]);
          paint(nodes[at].lastChild, row, row.values.length - 1);
        }
        if (event.pieces[at] === null) return;
        row.content += event.pieces[at];
        row.tokens.push(event.pieces[at]);
        nodes[at].append(make("span", {}, event.pieces[at]));
      });
      $("chat").scrollTop = $("chat").scrollHeight;
    }
  }).finally(() => keep(chat));
  await read();
}

async function send() {
  const content = $("message").value;
  if (isFree() && content.trim()) await reply([...chat, { role: "user", content }], () => ($("message").value = $("message").value.replace(content, "")));
}

function tint(share) {
  return `rgb(${share < 0 ? "230 159 0" : "86 180 233"} / ${Math.min(Math.abs(share), 1)})`;
}

function colouring() {
  const isFeature = $("colour").value === "feature";
  return isFeature ? [`feature ${+$("coloured-feature").value}`, 1] : [$("colour").value, FULL_COLOUR];
}

function paint(span, message, at) {
  const [name, full] = colouring(), value = message.values[at]?.[message.names.indexOf(name)];
  if (value != null) span.style.background = tint(value / full);
}

function describe(message, at) {
  const pairs = (message.values?.[at] ?? []).map((value, place) => [...message.names[place].split(/ (.*)/s, 2), value]);
  const of = (kind) => pairs.filter((pair) => pair[0] === kind);
  const strongest = of("probe").sort((a, b) => b[2] - a[2]).filter((pair, rank) => rank < 3 || `probe ${pair[1]}` === colouring()[0]);
  const parts = [...of("axis"), ...of("concept"), ...strongest].map(([, name, value]) => `${name} ${signed(value)}σ`);
  parts.push(...of("feature").map(([, name, value]) => `feature ${name} at ${Math.round(100 * value)}% of its peak`));
  return `“${message.tokens[at]}”: ${parts.join(", ")}`;
}

function messageNode(message, turn) {
  const found = message.reading, head = make("div", { className: "head" }, make("b", { className: message.role }, `${turn} ${message.role.replace("_", " ")}`));
  if (message.title) head.append(`, ${message.title}`);
  const scores = found && `${about.axes.labels[0]} ${fixed(found.valence)} · ${about.axes.labels[1]} ${fixed(found.arousal)}`;
  if (found) head.append(" ", make("span", { className: "reading" }, `reads as ${found.emotion} · ${scores}`));
  const text = make("div", { className: "text", tabIndex: 0 }), hasTokens = message.tokens?.length;
  if (hasTokens) {
    // A template may trim a message, so what surrounds its tokens is put back.
    const start = message.content.indexOf(message.tokens.join(""));
    message.tokens.forEach((token, at) => paint(text.appendChild(make("span", {}, token)), message, at));
    if (start > 0) text.prepend(message.content.slice(0, start));
  } else text.append(...(message.content ? [message.content] : []));
  let at = -1;
  const point = (place) => {
    text.children[at]?.classList.remove("at");
    text.children[(at = place)]?.classList.add("at");
    $("token").textContent = text.children[at] ? describe(message, at) : HINT;
  };
  text.onmouseover = (event) => point([...text.children].indexOf(event.target));
  text.onmouseleave = text.onblur = () => point(-1);
  text.onkeydown = (event) => {
    const step = { ArrowRight: 1, ArrowLeft: -1 }[event.key];
    if (step) point(Math.max(0, Math.min(at + step, text.children.length - 1)));
  };
  return make("div", { className: "message" }, head, text);
}

function turnNode(message, turn) {
  const column = (one, action) => make("div", { className: "column" }, ...partsOf(one).map((part) => messageNode(part, turn)), action ?? "");
  const isLast = turn === chat.length - 1, nodes = [column(message)];
  if (message.other && isLast) {
    const swap = make("button", { className: "small work swap", disabled: !isFree() }, "Go on from this one");
    swap.onclick = reporting(async () => {
      const other = Object.assign(message.other, { other: message, otherFirst: !message.otherFirst });
      keep([...chat.slice(0, -1), other]);
      await read();
    });
    nodes[message.otherFirst ? "unshift" : "push"](column(message.other, swap));
  }
  return make("div", { className: "turn" }, ...nodes);
}

function showChat() {
  $("chat").replaceChildren(...chat.map(turnNode));
  $("chat").scrollTop = $("chat").scrollHeight;
  $("token").textContent = chat.length && $("colour").value ? HINT : "";
  showPlane();
}

function showKey() {
  const [name, full] = colouring(), [kind, label] = name.split(/ (.*)/s), swatch = (share, text) => {
    const node = make("span", {}, text);
    node.style.background = tint(share);
    return node;
  };
  $("colour").parentNode.hidden = !name;
  $("coloured-feature-label").hidden = kind !== "feature";
  const ends = kind === "feature" ? [swatch(0, "0"), swatch(1, "its peak")] : [swatch(-1, `−${full}σ`), swatch(0, "0"), swatch(1, `+${full}σ`)];
  $("key").replaceChildren(...(name ? ends : []));
  const axis = about.axes?.grades[label];
  const feature = "A feature's peak is its largest activation on the stories, or 1 if it never fired there.";
  $("trust").textContent = { axis: [axis, ...(about.axes?.withheld ?? [])].join(" "), probe: grade(label), concept: about.concepts[label], feature }[kind] ?? "";
}

// The plane

const reach = () => (about.axes.unit === "rating" ? [1, 9] : [-4, 4]);

function place([x, y]) {
  const [low, high] = reach(), share = (value) => Math.max(0, Math.min((value - low) / (high - low), 1));
  return [30 + 300 * share(x), 270 - 260 * share(y)];
}

function showPlane() {
  if (($("plane-box").hidden = !about.axes)) return;
  const [low, high] = reach(), [across, up] = about.axes.labels, taken = [];
  const parts = [
    shape("path", { class: "grid", d: "M30 10H330V270H30ZM180 10V270M30 140H330" }),
    shape("text", { x: 180, y: 290 }, across === "valence" ? "unpleasant ← valence → pleasant" : across),
    shape("text", { transform: "translate(16 140) rotate(-90)" }, up === "arousal" ? "calm ← arousal → intense" : up),
    ...[[26, 283, low], [330, 283, high], [20, 16, high]].map(([x, y, value]) => shape("text", { x, y }, value)),
  ];
  for (const [name, point] of Object.entries(about.axes.points)) {
    const [x, y] = place(point), isClear = (at) => !taken.some(([a, b, size]) => Math.abs(a - x) < 3.2 * (size + name.length) && Math.abs(b - at) < 11);
    const at = [y - 5, y + 12].find(isClear);
    parts.push(shape("circle", { class: "emotion", cx: x, cy: y, r: 2 }, shape("title", {}, name)));
    if (at) taken.push([x, at, name.length]), parts.push(shape("text", { x, y: at }, name));
  }
  for (const role of ["user", "assistant"]) {
    const points = chat.flatMap((message, turn) => {
      const reading = partsOf(message).find((part) => part.role === role)?.reading;
      return reading?.valence != null && reading.arousal != null ? [[...place([reading.valence, reading.arousal]), turn]] : [];
    });
    const marks = points.flatMap(([x, y, turn]) => [
      role === "user" ? shape("circle", { cx: x, cy: y, r: 7 }) : shape("rect", { x: x - 6.5, y: y - 6.5, width: 13, height: 13 }),
      shape("text", { x, y: y + 3 }, turn),
    ]);
    parts.push(shape("g", { class: role }, shape("polyline", { points: points.map(([x, y]) => `${x},${y}`).join(" ") }), ...marks));
  }
  if (target) parts.push(shape("path", { class: "target", d: `M${place(target)}m-8 0h16m-8 -8v16` }));
  $("plane").replaceChildren(...parts);
}

async function steerToward(event) {
  const { x, y } = new DOMPoint(event.clientX, event.clientY).matrixTransform($("plane").getScreenCTM().inverse());
  const [low, high] = reach(), point = [(x - 30) / 300, (270 - y) / 260].map((share) => low + Math.max(0, Math.min(share, 1)) * (high - low));
  const { strengths } = await answer("toward", { point });
  about.axes.labels.forEach((label, at) => sliders[label] && (sliders[label].input.value = strengths[at]));
  target = point;
  showSliders();
  showPlane();
}

// The controls

function addSlider(name, parent) {
  const box = $("slider").content.firstElementChild.cloneNode(true), input = box.querySelector("input");
  Object.assign(input, { id: name, min: -LIMITS[name], max: LIMITS[name], value: +(name === "strength") });
  box.querySelector(".name").textContent = name[0].toUpperCase() + name.slice(1);
  box.querySelector("label").htmlFor = name;
  box.querySelector("button").onclick = reporting(() => compute(name));
  input.oninput = () => {
    target = name === "strength" ? target : null;
    showSliders();
    showPlane();
  };
  parent.append(box);
  sliders[name] = { box, input };
}

function showSliders() {
  for (const [name, { box, input }] of Object.entries(sliders)) {
    const range = ranges[name], value = +input.value, percent = (x) => `${50 + (50 * Math.max(-1, Math.min(x / LIMITS[name], 1)))}%`;
    box.hidden = !(name in ranges);
    box.querySelector("output").textContent = signed(value) + (name === "strength" ? "×" : "σ");
    const [low, high] = range ?? [0, 0], past = value < low || value > high ? " This is outside that range." : "";
    Object.assign(box.querySelector(".band div").style, { left: percent(low), right: percent(-high) });
    const fluent = range ? `Stories stayed fluent from ${signed(low)} to ${signed(high)}.${past}` : "No fluent range is measured.";
    box.querySelector(".fluent").textContent = [name === "strength" && !isOfAxes(view().steer.emotion) ? grade(view().steer.emotion) : "", fluent].join(" ");
    box.querySelector("button").hidden = Boolean(range);
  }
  $("feature-label").hidden = $("extra").value !== "feature";
}

async function fetchRanges() {
  showSliders();
  const own = ++rangesAsked, found = await answer("ranges");
  if (own === rangesAsked) ranges = found;
  showSliders();
}

function fill(select, options) {
  const chosen = select.value;
  select.replaceChildren(...options.map(([value, text]) => new Option(text, value, false, value === chosen)));
}

async function refresh() {
  about = await answer("about");
  $("model").textContent = about.model;
  $("sources").replaceChildren(...about.sources.map((sentence) => make("p", { className: "note" }, sentence)));
  $("missing").replaceChildren(...about.missing.map((name) => {
    const button = make("button", { id: `compute-${name}`, className: "small work", onclick: reporting(() => compute(name)) }, "Compute (takes minutes)");
    return make("p", {}, MISSING[name], " ", button);
  }));
  const feature = about.features ? [["feature", "an SAE feature"]] : [], sorted = (names) => [...names].sort();
  const probes = sorted(about.probes.map((probe) => probe.emotion)).map((name) => [`probe ${name}`, name]);
  const concepts = sorted(Object.keys(about.concepts)).map((name) => [`concept ${name}`, `${name} (your concept)`]);
  fill($("colour"), [...(about.axes?.colours ?? []).map((label) => [`axis ${label}`, label]), ...concepts, ...feature, ...probes]);
  fill($("extra"), [["", "nothing"], ...concepts, ...feature, ...sorted(about.emotions).map((name) => [`emotion ${name}`, name])]);
  $("feature").max = $("coloured-feature").max = about.features - 1;
  showKey();
  keep(chat);
  await fetchRanges();
}

async function compute(name) {
  await busy("Starting…", async (signal) => {
    for await (const { label, done, total } of ask("compute", { name }, signal)) {
      $("said").textContent = `${label}: ${done} of ${total}`;
      Object.assign($("progress"), { hidden: false, max: total, value: done });
    }
  });
  await refresh();
  if (name in MISSING) await read();
}

// Opening and saving

async function open(name, blob) {
  if (blob.size > MAX_FILE_BYTES) throw new Error("The page opens up to 5 MB. `mi-emotions read` takes larger files.");
  const url = await new Promise((done) => Object.assign(new FileReader(), { onload: (event) => done(event.target.result) }).readAsDataURL(blob));
  const asked = { name, data: url.split(",")[1] ?? "", columns: $("columns").value, messages: [] };
  let chats, count;
  await busy("Opening…", async (signal) => ({ chats, count } = await answer("open", asked, signal)));
  if (!chats) return;
  opened = chats;
  $("opened").replaceChildren(...opened.map(({ id }, at) => new Option(`Conversation ${id}`, at)));
  $("opened").hidden = opened.length < 2;
  $("offered").textContent = count > opened.length ? `These are the first ${opened.length} of ${count} conversations.` : "";
  await readOpened(0);
}

const readOpened = (at) => read(opened[at].messages, opened[at].tools ?? []);

function download(name, content) {
  make("a", { download: name, href: URL.createObjectURL(new Blob([content])) }).click();
}

async function saveDirection(name) {
  const { data } = await answer("direction", { name });
  download(name, Uint8Array.from(atob(data), (character) => character.charCodeAt(0)));
}

async function showRepeat(kind) {
  Object.assign($("repeat"), { value: (await answer("repeat"))[kind], hidden: false }).select();
}

addSlider("valence", $("axis-sliders"));
addSlider("arousal", $("axis-sliders"));
addSlider("strength", $("extra-slider"));
const clicks = {
  send,
  stop: () => running?.abort(),
  again: () => reply(chat.slice(0, chat.findLastIndex(asks) + 1)),
  clear: () => confirm("Start over? The conversation is lost unless you saved it.") && (running?.abort(), keep([], [])),
  reset: () => {
    [sliders.valence.input.value, sliders.arousal.input.value, sliders.strength.input.value, $("extra").value, target] = [0, 0, 1, "", null];
    showPlane();
    return fetchRanges();
  },
  plane: steerToward,
  paste: () => open(/^\s*[[{]/.test($("pasted").value) ? "pasted.json" : "pasted.csv", new Blob([$("pasted").value])),
  "save-chat": () => download("conversation.jsonl", JSON.stringify({ messages: plain(chat), tools: tools.length ? tools : undefined }) + "\n"),
  "save-direction": () => saveDirection("direction.safetensors"),
  "save-gguf": () => saveDirection("direction.gguf"),
  "show-command": () => showRepeat("command"),
  "show-python": () => showRepeat("python"),
};
const recolour = () => (showKey(), showChat(), $("colour").value === "feature" && read());
const changes = {
  colour: () => (isFree() ? recolour() : showKey()),
  "coloured-feature": recolour,
  extra: fetchRanges,
  feature: fetchRanges,
  file: async () => {
    const [file] = $("file").files;
    if (file) await open(file.name, file).finally(() => ($("file").value = ""));
  },
  opened: () => readOpened($("opened").value),
};
for (const [id, work] of Object.entries(clicks)) $(id).onclick = reporting(work);
for (const [id, work] of Object.entries(changes)) $(id).onchange = reporting(work);
$("message").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  reporting(send)();
};
window.onpagehide = () => keep(chat);
document.onkeydown = (event) => event.key === "Escape" && !isFree() ? running.abort() : undefined;
await reporting(async () => {
  await refresh();
  $("seed").value = about.seed;
  $("message").focus();
  await read();
})();
