"""The size and speed of an explorer of GPT-2's 144 heads on four prompts of 64 tokens."""

import shutil
import statistics
from pathlib import Path

import tyro
from playwright.sync_api import sync_playwright

from benchmarks.timing import show, timed
from cfinterp import plots
from cfinterp.models import load_pretrained

TEXTS = (
    "When Mara lent her bicycle to Tom, Tom thanked Mara and rode it down to the harbour.",
    "The samples were dried, weighed and stored, and each weight was written in the log.",
    "def mean(values):\n    return sum(values) / len(values)\n\nprint(mean([2, 4, 9]))\n",
    "Quartz lantern pickle orbit saddle violet comma thunder walnut ferry glacier biscuit.",
)
CHANGES = {
    "head": "root.querySelectorAll('.thumbnail')[i + 1].click()",
    "prompt": "choose('.prompt', (i + 1) % 4)",
    "score": "choose('.score', (i + 1) % 4)",
    "token": "root.querySelectorAll('.first .token')[i + 20].click()",
}
UNTIL_PAINTED = """async i => {
  const root = document.querySelector('.explorer');
  const choose = (menu, value) =>
    Object.assign(root.querySelector(menu), { value }).dispatchEvent(new Event('change'));
  const start = performance.now();
  CHANGE;
  await new Promise(done => requestAnimationFrame(() => setTimeout(done)));
  return performance.now() - start;
}"""


def main(out: Path = Path("reports/explorer.html"), reuse: bool = False) -> None:
    """Each change is timed in headless Chromium until the next frame, as the median of nine.

    Args:
        out: Where the page is written.
        reuse: Time the page that is already there.
    """
    if not reuse:
        model = load_pretrained("gpt2", "cpu")
        tokens = model.to_tokens([" ".join([text] * 5) for text in TEXTS])[:, :64]
        plots.attention_explorer(model, tokens).save(out)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"),
            args=["--disable-gpu", "--disable-background-networking"],
        )
        page = browser.new_page(offline=True)

        def load() -> None:
            page.goto(out.resolve().as_uri())
            page.wait_for_selector(".explorer.ready")

        row = {"MB": out.stat().st_size / 1e6, "opening, s": timed(load)[0]}
        for name, change in CHANGES.items():
            script = UNTIL_PAINTED.replace("CHANGE", change)
            row[f"{name}, ms"] = statistics.median(page.evaluate(script, i) for i in range(9))
    show([row])


if __name__ == "__main__":
    tyro.cli(main)
