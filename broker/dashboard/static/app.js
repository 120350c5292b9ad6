// Whatever comes from the server enters the page as a text node, never as markup.
// The content security policy makes the browser refuse anything else.

const REFRESH = 2_000;
const DOCTOR_REFRESH = 15_000;
const HISTORY = 15 * 60_000;
const COLOURS = 8;
const STATES = ["ready", "leased", "scheduled", "retrying", "blocked", "dead"];

const $ = (selector) => document.querySelector(selector);

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") node.addEventListener(name, value);
    else node.setAttribute(name, value);
  }
  node.append(...children);
  return node;
}
const html = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) => fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

// sync replaces only the children that changed, so that a refresh loses no click, focus or selection.
function sync(parent, children) {
  children.forEach((child, i) => {
    const old = parent.children[i];
    if (!old) parent.append(child);
    else if (old.tagName === "TR" && old.dataset.key === child.dataset.key) sync(old, [...child.children]);
    else if (!old.isEqualNode(child)) old.replaceWith(child);
  });
  while (parent.children.length > children.length) parent.lastChild.remove();
}

const number = (n) => Math.round(n).toLocaleString("en");
const compact = (n) => n.toLocaleString("en", { notation: "compact" });
const counted = (n, noun) => `${number(n)} ${noun}${n === 1 ? "" : "s"}`;
const since = (time) => age((Date.now() - Date.parse(time)) / 1000);

function age(seconds) {
  if (seconds < 1) return seconds > 0 ? `${Math.round(seconds * 1000)} ms` : "0 s";
  const s = Math.floor(seconds);
  const parts = [[Math.floor(s / 86400), "d"], [Math.floor(s / 3600) % 24, "h"], [Math.floor(s / 60) % 60, "m"], [s % 60, "s"]];
  const first = parts.findIndex(([n]) => n > 0);
  return parts.slice(first, first + 2).filter(([n]) => n > 0).map((part) => part.join(" ")).join(" ");
}

// The server

let token = sessionStorage.getItem("postern-token") ?? "";

async function call(method, path, query = {}) {
  const headers = token ? { Authorization: `Bearer ${token}` } : {};
  // location may hold the credentials of a proxy in front, which fetch refuses.
  const url = new URL(`api/${path}?${new URLSearchParams(query)}`, location.origin + location.pathname);
  const response = await fetch(url, { method, headers });
  const body = await response.json().catch(() => ({ error: `${response.status} ${response.statusText}` }));
  if (!response.ok) throw Object.assign(new Error(body.error), { status: response.status });
  return body;
}

// outbox is what is known of the selected outbox. An answer that arrives after
// another was selected is dropped.
let outbox = newOutbox(0);

function newOutbox(index) {
  return { index, queues: new Map(), letters: [], filter: { queue: "", error: "" }, listing: 0, deadCounts: null, examinedAt: 0 };
}

let toastTimer;

function toast(text) {
  Object.assign($("#toast"), { textContent: text, hidden: false });
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => ($("#toast").hidden = true), 6_000);
}

async function change(action, query, describe) {
  try {
    toast(describe(await call("POST", `${outbox.index}/${action}`, query)));
  } catch (error) {
    toast(`Failed: ${error.message}`);
  }
  outbox.examinedAt = 0;
  await refresh();
}

// Queues

// record keeps a queue that has emptied, which the server no longer lists, until its history has passed.
function record(status) {
  const now = Date.now();
  for (const q of status.queues) {
    if (!outbox.queues.has(q.queue)) outbox.queues.set(q.queue, { colour: `c${outbox.queues.size % COLOURS}`, points: [] });
    Object.assign(outbox.queues.get(q.queue), { latest: q, seenAt: now });
  }
  for (const [name, queue] of outbox.queues) {
    if (queue.seenAt < now) queue.latest = { queue: name, estimated: [], oldest_ready_age_seconds: 0, ...Object.fromEntries(STATES.map((s) => [s, 0])) };
    if (queue.seenAt < now - HISTORY) outbox.queues.delete(name);
    queue.points = queue.points.filter((p) => p.at > now - HISTORY);
    queue.points.push({ at: now, ready: queue.latest.ready, age: queue.latest.oldest_ready_age_seconds });
  }
}

function cell(label, value, text = number(value), alarm = "") {
  return html("td", { class: `n ${value > 0 ? alarm : "zero"}`, "data-label": label }, text);
}

function queueRow({ latest: q, colour }) {
  const counts = STATES.map((state) => {
    let text = (q.estimated.includes(state) ? "~" : "") + number(q[state]);
    if (state === "dead" && q.dead > 0) text = html("button", { class: "link", click: () => browse(q.queue) }, text);
    return cell(state[0].toUpperCase() + state.slice(1), q[state], text, { dead: "bad", retrying: "warn" }[state]);
  });
  const [action, label, done] = q.paused ? ["resume", "Resume", "Resumed"] : ["pause", "Pause", "Paused"];
  return html("tr", { "data-key": q.queue },
    html("td", { class: "name" }, html("span", { class: `swatch ${colour}` }), html("bdi", {}, q.queue), q.paused ? html("span", { class: "tag warn" }, "paused") : "",
      q.last_error ? html("bdi", { class: "reason error", title: q.last_error }, `Failing for ${age(q.failing_seconds)}: ${q.last_error}`) : ""),
    ...counts,
    cell("Oldest", q.oldest_age_seconds, q.oldest_age_seconds > 0 ? age(q.oldest_age_seconds) : "–"),
    html("td", { class: "n" }, html("button", { class: `changes ${action}`, click: () => change(action, { queue: q.queue }, () => `${done} ${q.queue}.`) }, label)));
}

function showQueues(status) {
  record(status);
  const queues = [...outbox.queues.values()].sort((a, b) => a.latest.queue.localeCompare(b.latest.queue));
  sync($("#queues tbody"), queues.map(queueRow));
  $("#queues .note").textContent = [
    status.queues.some((q) => q.estimated.length > 0) && "~ marks an estimate",
    status.truncated && `only the first ${number(status.queues.length)} queues`,
  ].filter(Boolean).join(" · ");
  const estimate = status.queues.some((q) => q.estimated.includes("ready")) ? "~" : "";
  $("#backlog-chart strong").textContent = estimate + number(status.queues.reduce((sum, q) => sum + q.ready, 0));
  $("#age-chart strong").textContent = age(Math.max(0, ...status.queues.map((q) => q.oldest_ready_age_seconds)));
  drawCharts();

  const select = $("#dead-queue"), chosen = select.value;
  const names = new Set(["", ...status.queues.filter((q) => q.dead > 0).map((q) => q.queue), chosen]);
  sync(select, [...names].map((name) => html("option", { value: name }, name || "All queues")));
  select.value = chosen;

  // The list follows the counts, unless the viewer has paged on.
  const deadCounts = JSON.stringify(status.queues.filter((q) => q.dead > 0).map((q) => [q.queue, q.dead]));
  if (deadCounts !== outbox.deadCounts && !outbox.paged) listDead();
  outbox.deadCounts = deadCounts;
  showDead();
}

// Charts

function drawCharts() {
  const round = (max) => [1, 2, 3, 4, 5, 6, 8, 10].map((m) => m * 10 ** Math.floor(Math.log10(max))).find((top) => top >= max);
  const roundAge = (max) => [1, 2, 10, 20, 30, 60, 120, 240, 600, 1200, 3600, 7200, 21600, 43200].find((top) => top >= max) ?? 86400 * Math.ceil(max / 86400);
  drawChart($("#backlog-chart svg"), "ready", (max) => round(Math.max(max, 10)), compact);
  drawChart($("#age-chart svg"), "age", roundAge, age);
}

function drawChart(chart, field, ceiling, label) {
  const peak = (queue) => Math.max(...queue.points.map((p) => p[field]));
  const queues = [...outbox.queues.values()].sort((a, b) => peak(b) - peak(a)).slice(0, COLOURS);
  const now = Date.now(), seen = now - Math.min(now, ...queues.map((q) => q.points[0].at));
  const span = [60_000, 120_000, 300_000].find((s) => s + 10_000 >= seen) ?? HISTORY;
  const top = ceiling(Math.max(0, ...queues.map(peak)));
  const [left, right, roof, floor] = [46, chart.clientWidth - 4, 8, chart.clientHeight - 20];
  const x = (at) => right - ((now - at) / span) * (right - left);
  const y = (value) => floor - (value / top) * (floor - roof);

  const axes = [0, top / 2, top].flatMap((value) => [
    svg("line", { x1: left, x2: right, y1: y(value), y2: y(value) }),
    svg("text", { x: left - 8, y: y(value) + 4, "text-anchor": "end" }, label(value)),
  ]);
  const times = [[span, "start"], [span / 2, "middle"], [0, "end"]].map(([ago, anchor]) =>
    svg("text", { x: x(now - ago), y: floor + 16, "text-anchor": anchor }, ago ? `${age(ago / 1000)} ago` : "now"));
  const lines = queues.flatMap((queue) => {
    const points = queue.points.filter((p) => p.at >= now - span).map((p) => [x(p.at), y(p[field])]);
    if (points.length === 0) return [];
    const [cx, cy] = points.at(-1);
    return svg("g", { class: queue.colour },
      svg("title", {}, queue.latest.queue),
      svg("polygon", { points: [[points[0][0], floor], ...points, [cx, floor]].join(" ") }),
      svg("polyline", { points: points.join(" ") }),
      svg("circle", { cx, cy, r: 3 }));
  });
  chart.replaceChildren(...axes, ...times, ...lines);
}

// Routes

let routeSamples = [];

function showRoutes(routes) {
  const now = Date.now();
  routeSamples = [...routeSamples.slice(-3), { at: now, delivered: new Map(routes.map((r) => [r.name, r.delivered])) }];
  const [earlier] = routeSamples;
  $("#routes").hidden = routes.length === 0;
  sync($("#routes tbody"), routes.map((route) => {
    const rate = Math.max(0, route.delivered - earlier.delivered.get(route.name)) / ((now - earlier.at) / 1000);
    const mood = { running: "good", waiting: "bad" }[route.state] ?? "muted";
    return html("tr", { "data-key": route.name },
      html("td", { class: "name" }, route.name),
      html("td", { class: "wide" },
        html("span", { class: `tag ${mood}`, title: `since ${new Date(route.since).toLocaleString()}` }, route.state),
        html("span", { class: "reason" }, route.reason)),
      cell("Rate", rate, Number.isFinite(rate) ? `${rate > 0 && rate < 10 ? rate.toFixed(1) : number(rate)}/s` : "–"),
      cell("Delivered", route.delivered),
      cell("Retried", route.retried),
      cell("Dead", route.dead_lettered, undefined, "bad"));
  }));
}

// The doctor

async function examine() {
  const patient = outbox;
  if (patient.examining || Date.now() - patient.examinedAt < DOCTOR_REFRESH) return;
  Object.assign(patient, { examining: true, examinedAt: Date.now() });
  let findings = [], note;
  try {
    findings = await call("GET", `${patient.index}/doctor`);
    const problems = findings.filter((f) => f.severity === "problem").length;
    note = findings.length ? `${counted(problems, "problem")}, ${counted(findings.length - problems, "warning")}` : "Nothing is wrong";
  } catch (error) {
    note = `Could not examine the outbox: ${error.message}`;
  }
  patient.examining = false;
  if (patient !== outbox) return;
  $("#doctor .note").textContent = note;
  sync($("#doctor ul"), findings.map((f) => html("li", {},
    html("span", { class: `tag ${f.severity === "problem" ? "bad" : "warn"}` }, f.severity), html("p", {}, f.summary), html("pre", {}, f.fix))));
}

// Dead letters

function browse(queue) {
  $("#dead-queue").value = queue;
  $("#dead-error").value = "";
  search();
  $("#dead").scrollIntoView({ behavior: "smooth" });
}

function search() {
  outbox.filter = { queue: $("#dead-queue").value, error: $("#dead-error").value };
  listDead();
}

async function listDead(more = false) {
  const owner = outbox, listing = ++owner.listing, before = more ? owner.letters : [], filter = owner.filter;
  try {
    const page = await call("GET", `${owner.index}/dead`, { ...filter, after: before.at(-1)?.cursor ?? "" });
    if (owner !== outbox || listing !== owner.listing) return;
    Object.assign(owner, { letters: [...before, ...page.letters], paged: more, listed: filter });
    $("#dead .foot").hidden = !page.more;
  } catch (error) {
    owner.deadCounts = null;
    return toast(`Could not list the dead letters: ${error.message}`);
  }
  showDead();
}

function showDead() {
  $("#redrive-all").disabled = outbox.letters.length === 0;
  sync($("#dead tbody"), outbox.letters.map((letter) => html("tr", { "data-key": letter.cursor, click: () => openLetter(letter.cursor) },
    html("td", {}, html("button", { class: "link" }, letter.id)),
    html("td", { "data-label": "Queue" }, letter.queue),
    html("td", { class: "wide" }, letter.error),
    cell("Attempts", letter.attempts),
    cell("Died", 1, `${since(letter.died_at)} ago`))));
}

async function openLetter(cursor) {
  const at = outbox.letters.findIndex((l) => l.cursor === cursor), letter = outbox.letters[at], previous = outbox.letters[at - 1];
  // Ids can repeat. The cursor of the letter before and the error tell which one is meant.
  const which = { queue: letter.queue, id: letter.id, error: outbox.listed.error, after: previous?.queue === letter.queue ? previous.cursor : "" };
  let payload;
  try {
    payload = await call("GET", `${outbox.index}/letter`, which);
  } catch (error) {
    return toast(`Could not read it: ${error.message}`);
  }
  const fields = [
    ["Id", letter.id], ["Queue", letter.queue], ["Subject", letter.subject],
    ["Key", letter.key && letter.key + (letter.holds_key ? " (held until this is redriven or purged)" : "")],
    ["Headers", Object.entries(letter.headers ?? {}).map((header) => header.join(": ")).join("\n")],
    ["Published", new Date(letter.published_at).toLocaleString()],
    ["Died", `${new Date(letter.died_at).toLocaleString()}, after ${counted(letter.attempts, "attempt")}`],
    ["Error", letter.error],
    ["Payload", `${counted(letter.payload_bytes, "byte")}, as ${payload.form}${payload.cut ? "; only the start is shown" : ""}`],
  ];
  $("#letter dl").replaceChildren(...fields.filter(([, value]) => value).flatMap(([name, value]) =>
    [html("dt", {}, name), html("dd", { class: name === "Error" ? "bad" : "" }, value)]));
  $("#payload").textContent = payload.text;
  $("#redrive-one").onclick = () => redrive({ queue: letter.queue, id: letter.id });
  $("#letter").showModal();
}

async function redrive(filter) {
  await change("redrive", filter, (count) => `Redrove ${counted(count, "dead letter")}.`);
  await listDead();
}

function askToRedrive() {
  const filter = outbox.listed;
  const where = filter.queue ? `of ${filter.queue}` : "of every queue";
  $("#question").textContent = `Redrive all dead letters ${where}${filter.error ? ` whose error contains “${filter.error}”` : ""}?`;
  $("#confirmed").onclick = () => redrive(filter);
  $("#confirm").showModal();
}

// The page

function showOverview({ outboxes, routes, read_only }) {
  $("#login").hidden = true;
  $("main").hidden = false;
  $("#read-only").hidden = !read_only;
  document.body.classList.toggle("read-only", read_only);
  document.body.classList.toggle("no-outbox", outboxes.length === 0);
  $("#outbox-name").textContent = outboxes.length === 1 ? outboxes[0] : "";
  $("#outbox").hidden = outboxes.length < 2;
  sync($("#outbox"), outboxes.map((name, i) => html("option", { value: i }, name)));
  showRoutes(routes);
}

let refreshes = 0;

async function refresh() {
  const mine = ++refreshes;
  let trouble = "";
  try {
    const overview = await call("GET", "overview");
    showOverview(overview);
    if (overview.outboxes.length > 0) {
      examine();
      const status = await call("GET", `${outbox.index}/queues`);
      if (mine !== refreshes) return;
      showQueues(status);
    }
  } catch (error) {
    const locked = error.status === 401;
    trouble = `These figures are out of date: ${error.message}`;
    $("#login").hidden = !locked;
    $("#login-error").textContent = token ? "That is not the token." : "";
    $("main").hidden = locked;
  }
  Object.assign($("#trouble"), { textContent: trouble, hidden: !trouble });
  Object.assign($("#live"), trouble ? { textContent: "not live", className: "tag bad" } : { textContent: "live", className: "tag good" });
}

function onSubmit(selector, handle) {
  $(selector).addEventListener("submit", (event) => {
    event.preventDefault();
    handle();
  });
}

onSubmit("#login", () => {
  token = $("#token").value.trim().replace(/[^!-~]/g, "?"); // a header cannot carry more
  sessionStorage.setItem("postern-token", token);
  $("#token").value = "";
  refresh();
});
onSubmit("#dead-filter", search);
$("#dead-queue").addEventListener("change", search);
$("#dead-more").addEventListener("click", () => listDead(true));
$("#redrive-all").addEventListener("click", askToRedrive);
$("#outbox").addEventListener("change", (event) => {
  outbox = newOutbox(Number(event.target.value));
  for (const part of ["#queues tbody", "#doctor ul", "#dead tbody"]) $(part).replaceChildren();
  $("#doctor .note").textContent = "Examining…";
  $("#dead-filter").reset();
  $("#redrive-all").disabled = true;
  refresh();
});
addEventListener("resize", drawCharts);

await refresh();
for (;;) {
  await new Promise((resolve) => setTimeout(resolve, REFRESH));
  if (!document.hidden && $("#login").hidden) await refresh();
}
