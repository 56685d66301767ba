// The served list of a folder's runs.

const LIST_SECONDS = 2;
let listed = JSON.parse(document.getElementById("contents").textContent);

function page() {
  const isReadable = (run) => run.status !== "unreadable";
  const linked = (run) => [
    tickBox("ticked", run.query, `Compare ${run.name}`),
    element("a", { href: addressOf("/run", run.query) }, run.name),
  ];
  const columns = [
    {
      name: "run",
      value: (run) => run.name,
      show: (run) => (isReadable(run) ? linked(run) : run.name),
    },
    {
      name: "status",
      value: (run) => statusWord(run.status),
      show: (run) => statusMark(run.status),
    },
    { name: "best", value: (run) => run.best },
    {
      name: "started",
      value: (run) => run.start || null,
      show: (run) => clock(run.start),
      left: true,
      descending: true,
    },
    { name: "steps", value: (run) => run.steps },
    { name: "trials", value: (run) => (isReadable(run) ? run.trials : null) },
  ];
  const runs = listed.runs.toSorted((a, b) => b.start - a.start);
  const readable = runs.filter(isReadable).map((run) => run.query);
  const ticked = view.get("ticked", []).filter((query) => readable.includes(query));
  const compare =
    ticked.length > 1
      ? element("a", { href: addressOf("/compare", ...ticked) }, `Compare ${ticked.length} runs`)
      : quiet("tick two or more to compare them");
  const shown = runs.length
    ? table(columns, runs, "runs")
    : note(
        "A run in this folder or its runs/ appears here when it starts. For others, name their folder after dasktrain serve.",
      );
  const title = element("h1", {}, "Runs", quiet(listed.folder));
  return [
    element("main", {}, title, card(count(runs.length, "run"), compare, shown)),
    troubleBanner(),
  ];
}

function takeList(answer) {
  const isNew = JSON.stringify(answer) !== JSON.stringify(listed);
  listed = answer;
  return isNew;
}

render();
keepPolling(LIST_SECONDS, () => ({}), takeList);
