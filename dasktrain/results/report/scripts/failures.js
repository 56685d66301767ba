// Failed trials by cause, and the attempts that did not give their trial's result.

const SHOWN_CAUSES = 50;

// Causes that differ only in numbers are listed together, under the traceback of the first.
function failedTrialsCard() {
  const ordered = run.steps.flatMap((step) => inNumberOrder(step.trials));
  const failed = ordered.filter(hasFailed);
  if (!failed.length) return null;
  const groups = [...grouped(failed, (trial) => trial.message?.group).values()];
  groups.sort((a, b) => b.length - a.length);
  const listed = groups.slice(0, SHOWN_CAUSES).map((trials, i) => {
    const { cause, text } = trials[0].message ?? {};
    const varies = trials.some((trial) => trial.message?.cause !== cause);
    const tally = count(trials.length, "trial") + (varies ? ", with differing numbers" : "");
    const summary = element("summary", {}, element("code", {}, cause), " ", quiet(tally));
    return element("details", { open: i < 3 }, summary, trialLinks(trials), pre(text));
  });
  const more = groups.length - listed.length;
  const cut = `And ${count(more, "rarer cause")}: filter a table of trials by "failed".`;
  const noun = failed.some((trial) => trial.status === "diverged")
    ? "failed or diverged"
    : "failed";
  return card(count(failed.length, `${noun} trial`), null, listed, more > 0 && note(cut));
}

function attemptsCard(outcome, titleFor) {
  const bars = run.trials
    .flatMap((trial) => trial.attempts)
    .filter((bar) => bar.outcome === outcome)
    .sort((a, b) => a.end - b.end);
  if (!bars.length) return null;
  const columns = [
    { name: "trial", value: attemptName, show: (bar) => trialLink(bar.trial, attemptName(bar)) },
    { name: "cause", value: (bar) => bar.message?.cause },
    { name: "on", value: (bar) => bar.place },
    { name: "at", value: (bar) => bar.end, show: (bar) => clock(run.start + bar.end), left: true },
    {
      name: "the trial now",
      value: (bar) => statusWord(bar.trial.status),
      show: (bar) => statusMark(bar.trial.status),
    },
  ];
  return card(titleFor(bars.length), null, table(columns, bars, outcome));
}

const failureCards = () => [
  within("failed", failedTrialsCard),
  attemptsCard("retried", (number) => `${count(number, "attempt")} failed and retried`),
  attemptsCard("lost", (number) => count(number, "lost attempt")),
  attemptsCard(
    "interrupted",
    (number) => `${count(number, "attempt")} stopped on purpose, to run again`,
  ),
];
