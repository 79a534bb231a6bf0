// Follows a question, and puts its answer into the page. The form is never replaced, so typing in it survives.
addEventListener("DOMContentLoaded", async () => {
  const start = Date.now();
  for (let waiting; (waiting = document.querySelector(".waiting")); ) {
    await new Promise(resume => setTimeout(resume, 250));
    let status;
    try {
      status = (await (await fetch(waiting.dataset.progress)).json()).status;
      if (!status) showAnswer(await (await fetch(location.href)).text());
    } catch {
      status = "The server does not answer";
    }
    const line = waiting.querySelector("[role=status]");
    if (status && status !== line.textContent) line.textContent = status;
    waiting.querySelector("#elapsed").textContent = `${Math.round((Date.now() - start) / 1000)} s`;
  }
});

function showAnswer(text) {
  const arrived = new DOMParser().parseFromString(text, "text/html");
  const form = document.forms[0];
  const formTop = form.getBoundingClientRect().top;
  const parts = ["header", "#answer", "#details"].map(selector => [selector, arrived.querySelector(selector).childNodes]);
  for (const [selector, nodes] of parts) document.querySelector(selector).replaceChildren(...nodes);
  document.title = arrived.title;
  const isTyping = form.contains(document.activeElement);
  startReport();
  if (isTyping) scrollBy(0, form.getBoundingClientRect().top - formTop);
  else scrollTo(0, 0);
}
