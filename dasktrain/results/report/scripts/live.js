// What only a served report has: updates, the nodes and the logs.

const LIVE_SECONDS = 0.5;
const CLOCK_SECONDS = 5; // how often a running run's times move on while nothing else happens
const LOG_LETTERS = 100_000;

const logs = new Map();
let [logsShown, logsAsked] = [new Set(), []];

function wanted() {
  const trials = [openTrial(), ...run.steps.flatMap(tickedIn)].filter((t) => t?.epoch && !t.curves);
  logsAsked = [...logsShown];
  return {
    cursor: run.cursor,
    curves: trials.slice(0, 100).map((trial) => [trial.step.name, trial.number]),
    logs: logsAsked.map((key) => [logs.get(key)?.end ?? 0, ...JSON.parse(key)]),
  };
}

// Returns whether the log has changed.
function takeLog(key, [start, end, text]) {
  const log = logs.get(key);
  const goesOn = log?.end === start;
  const all = (goesOn ? log.text : "") + text;
  const isCut = all.length > LOG_LETTERS || (goesOn ? log.isCut : start > 0);
  logs.set(key, { end, text: all.slice(-LOG_LETTERS), isCut });
  return log?.end !== end;
}

function takeUpdate(update) {
  const grown = update.live.logs.filter((piece, i) => takeLog(logsAsked[i], piece));
  const facts = ({ status, message, live, steps }) =>
    JSON.stringify([status, message, live.nodes, steps.length]);
  const isDue = run.status === "running" && update.written - run.written > CLOCK_SECONDS;
  const isNew = update.steps.some(hasNews) || facts(update) !== facts(run) || isDue;
  if (isNew) take(update);
  run.cursor = update.cursor;
  return isNew || grown.length > 0;
}

// The end of a log, which stays scrolled to its end until the reader scrolls up.
function logText(...source) {
  const key = JSON.stringify(source);
  const log = logs.get(key);
  // A progress bar redraws its line with a carriage return.
  const lines = log?.text.split("\n").map((line) => line.split("\r").findLast(Boolean) ?? "");
  const text = !log
    ? "Reading…"
    : (log.isCut ? "… dasktrain logs has the rest\n" : "") + lines.join("\n");
  const properties = {
    className: "log",
    onscroll() {
      this.isAway = this.scrollHeight - this.scrollTop - this.clientHeight > 20;
    },
    onShown() {
      logsShown.add(key);
      if (!this.isAway) this.scrollTop = this.scrollHeight;
    },
    onDiscarded: () => (logsShown.delete(key), logs.delete(key)),
  };
  return within(key, () => element("pre", properties, text || "Nothing has been written."));
}

const masterLogCard = () => run.live && card("The master's log", null, logText());

function trialLogCard({ step, number, parts, attempts }) {
  if (!run.live || !attempts.length) return null;
  const part = choose(
    "Part",
    parts.map((each) => each.name),
  );
  return card("Log", part, logText(step.name, number, Math.max(0, part.selectedIndex)));
}

function nodesCard() {
  if (!run.live || run.status !== "running") return null;
  const columns = [
    { name: "node", value: (node) => node.name },
    { name: "offers", value: (node) => node.offer || null },
    { name: "runs", value: (node) => node.trials.join(", ") || null },
    { name: "notes", value: (node) => node.notes.join("; ") || null },
  ];
  const { nodes } = run.live;
  return card(
    count(nodes.length, "node"),
    null,
    nodes.length > 0 && table(columns, nodes, "nodes"),
  );
}
