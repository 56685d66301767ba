// Asking the server that gave this page for what is new, also after it was gone for a while.

const PATIENCE_SECONDS = 60;
let trouble = null;

function addressOf(path, ...queries) {
  const token = `token=${encodeURIComponent(new URLSearchParams(location.search).get("token"))}`;
  return `${path}?${[...queries, token].join("&")}`;
}

async function ask(body) {
  const signal = AbortSignal.timeout(1000 * PATIENCE_SECONDS);
  try {
    const answer = await fetch(location.href, {
      method: "POST",
      body: JSON.stringify(body),
      signal,
    });
    return answer.ok ? [await answer.json(), null] : [null, await answer.text()];
  } catch {
    return [null, "dasktrain serve does not answer. The page goes on when it is back."];
  }
}

// `takeAnswer` returns whether the page has changed. A hidden page asks for nothing.
async function keepPolling(seconds, request, takeAnswer) {
  for (;;) {
    if (!document.hidden) {
      const [[answer, problem], before] = [await ask(request()), trouble];
      trouble = problem;
      if ((answer && takeAnswer(answer)) || trouble !== before) render();
    }
    await new Promise((done) => setTimeout(done, 1000 * seconds));
  }
}

const troubleBanner = () =>
  trouble && element("p", { className: "banner problem", role: "alert" }, trouble);
