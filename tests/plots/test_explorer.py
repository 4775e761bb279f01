import pandas as pd
import pytest
import torch

import cfinterp
from cfinterp import InputError, hooks, plots
from cfinterp.devices import seeded

HOSTILE = "</script><img src=x onerror=window.hacked=1>"
PATTERNS = torch.randn(2, 3, 5, 5, generator=seeded(0)).mul(2).softmax(-1)
SCORES = pd.DataFrame(
    {"layer": [0, 0, 0, 1, 1], "head": [0, 1, 2, 0, 2], "score": [0.3, 0.1, 0.5, 0.9, 0.2]}
)


def drawn(page, card="first"):
    """The pattern that plotly has drawn in a card, with the first token's column put back."""
    script = "map => map.calcdata.map(trace => trace[0].z.map(row => [...row])).reverse()"
    return torch.cat([torch.tensor(z) for z in page.locator(f".{card} .map").evaluate(script)], 1)


def colouring(page):
    script = "tokens => tokens.map(token => Number(token.dataset.weight))"
    return torch.tensor(page.locator(".first .token").evaluate_all(script))


def order(page):
    return page.locator(".thumbnail b").all_text_contents()


def close(shown, expected):
    return shown.shape == expected.shape and torch.allclose(shown.float(), expected, atol=1e-4)


def click_cell(page, plot, layer, head):
    area = page.locator(f"{plot} .nsewdrag").first
    area.scroll_into_view_if_needed()
    box = area.bounding_box()
    x, y = box["x"] + (head + 0.5) * box["width"] / 3, box["y"] + (layer + 0.5) * box["height"] / 2
    page.mouse.click(x, y)
    page.wait_for_selector(f".thumbnail.first[data-head='{layer}.{head}']")


def test_heads_sort_and_open_by_mouse(explore):
    labels = ["a", "a", HOSTILE, "b", "a"]
    report = plots.Report("Heads")
    explorer = plots.Explorer.from_patterns(PATTERNS, labels, scores={HOSTILE: SCORES})
    report.section("Maps", "", plots.heatmap(SCORES), explorer)
    page = explore(report)
    assert order(page) == ["1.0", "0.2", "0.0", "1.2", "0.1", "1.1"]
    assert close(drawn(page), PATTERNS[1, 0]) and not close(drawn(page), PATTERNS[0, 0])
    page.select_option(".order", label="lowest first")
    assert order(page) == ["0.1", "1.2", "0.0", "0.2", "1.0", "1.1"]
    page.select_option(".score", label="entropy")
    entropy = torch.distributions.Categorical(PATTERNS[:, :, 1:]).entropy().mean(-1).flatten()
    assert order(page) == [f"{i // 3}.{i % 3}" for i in entropy.argsort().tolist()]

    page.click("[data-head='0.1']")
    assert close(drawn(page), PATTERNS[0, 1])
    for plot, head in ((".score-map", (1, 2)), ("#figure-1", (0, 2))):
        click_cell(page, plot, *head)
        assert close(drawn(page), PATTERNS[head])
    page.click("[data-head='1.1']", modifiers=["Shift"])
    assert close(drawn(page), PATTERNS[0, 2]) and close(drawn(page, "second"), PATTERNS[1, 1])

    page.locator(".first .token").nth(2).hover()
    assert close(colouring(page), PATTERNS[0, 2, 2])
    red = "tokens => tokens.map(token => Number(token.style.background.match(/\\d+/)))"
    reds = torch.tensor(page.locator(".first .token").evaluate_all(red))
    assert reds.argmin() == PATTERNS[0, 2, 2].argmax()
    page.select_option(".first .direction", "to")
    page.locator(".first .token").nth(3).hover()
    assert close(colouring(page), PATTERNS[0, 2, :, 3])
    page.check(".sink")
    assert close(drawn(page), PATTERNS[0, 2])
    assert page.locator(".first .token").all_text_contents() == labels
    assert page.evaluate("window.hacked") is None


def test_it_works_by_keyboard_at_800_pixels(explore):
    page = explore(plots.Explorer.from_patterns(PATTERNS, scores=SCORES), width=800)

    def tab_to(selector):
        for _ in range(12):
            page.keyboard.press("Tab")
            if page.locator(f"{selector}:focus").count():
                return
        pytest.fail(f"Tab never reaches {selector}")

    tab_to(".thumbnail")
    page.keyboard.press("ArrowRight")
    page.keyboard.press("Shift+ArrowRight")
    assert close(drawn(page), PATTERNS[0, 2]) and close(drawn(page, "second"), PATTERNS[0, 0])
    tab_to(".token")
    page.keyboard.press("Home")
    page.keyboard.press("ArrowRight")
    assert close(colouring(page), PATTERNS[0, 2, 1])
    first, second = (
        page.locator(f".{card} .map svg").first.bounding_box() for card in ("first", "second")
    )
    assert first["x"] + first["width"] <= second["x"] <= 800 - second["width"]
    assert page.evaluate("document.documentElement.scrollWidth") <= 800


def by_transformer_lens(model, asked, others, layer, head):
    """One head's pattern, and the outputs with it intact and at its mean, by plain hooks."""
    lens, tokens, other_tokens = model.to_lens(asked, others)
    name = f"blocks.{layer}.attn.hook_z"
    with torch.no_grad():
        mean = lens.run_with_cache(other_tokens)[1][name][:, :, head].mean(0)
        intact, cache = lens.run_with_cache(tokens)
        chosen = (torch.arange(cache[name].shape[2]) == head)[:, None]
        ablated = lens.run_with_hooks(
            tokens, fwd_hooks=[(name, lambda z, hook: mean[:, None].where(chosen, z))]
        )
    pattern = cache[f"blocks.{layer}.attn.hook_pattern"][:, head]
    return pattern, intact[:, -1, 0], ablated[:, -1, 0]


def assert_lines(page, expected):
    lines = dict(page.locator(".outcome-plot").evaluate("p => p.data.map(t => [t.name, t.y])"))
    for name, answers in expected.items():
        assert lines[name] == pytest.approx(answers.tolist(), abs=2e-3), name


def test_the_abduction_head_follows_z_and_the_answer_needs_it(explore):
    run, n = cfinterp.load("regression", device="cpu"), 5
    batch = run.task.sample(32, n=n)
    page = explore(plots.attention_explorer(run.model, batch, shown=2, vary={"z": range(n)}))
    page.select_option(".prompt", "1")

    patterns, intact, ablated = by_transformer_lens(run.model, batch, batch, 1, 0)
    targets = batch.targets[:, 0]
    scores = dict(
        t.rsplit(" ", 1) for t in page.locator(".first .head-scores span").all_inner_texts()
    )
    for name, score in {
        "abduction": patterns[range(32), 2 * n, 2 * batch.latents["z"] + 1].mean(),
        "previous token": patterns.diagonal(-1, 1, 2).mean(),
        "first token": patterns[:2, 1:, 0].mean(),
        "ablation effect": ((ablated - targets) ** 2 - (intact - targets) ** 2).mean(),
    }.items():
        assert float(scores[name]) == pytest.approx(score.item(), rel=0.005, abs=0.0051), name
    assert page.inner_text(".meaning").endswith(f"scores {1 / 12:.2g} to {1 / 11:.2g}.")

    x, y, x_cf = (batch.latents[name][[1] * n] for name in ("x", "y", "x_cf"))
    asked = run.task.prompt(x=x, y=y, z=torch.arange(n), x_cf=x_cf)
    patterns, intact, ablated = by_transformer_lens(
        run.model, asked, run.task.sample(128, 1, n), 1, 0
    )
    x, y, x_cf = x[0, :, 0].double(), y[0, :, 0].double(), x_cf[0, 0]
    theta, beta = torch.cartesian_prod(torch.linspace(-6, 6, 601), torch.linspace(-10, 10, 1001)).T
    draws = torch.cat([beta[:, None], x.expand(len(beta), n), y - beta[:, None] * x], 1)
    posterior = (-(draws - theta[:, None]).square().sum(1) / 2).softmax(0)  # each is N(θ, 1)
    bayes = y + (posterior * beta).sum() * (x_cf - x)
    expected = {"model": intact, "1.0 ablated": ablated, "Bayes": bayes}
    expected["index blind"] = bayes.mean().expand(n)
    expected["true answer"] = y + batch.latents["beta"][1] * (x_cf - x)
    assert ablated.std() < intact.std() / 2
    assert_lines(page, expected)

    assert page.inner_text(".setting-name") == f"z = {batch.latents['z'][1]}"
    assert page.locator(".first .token small").first.inner_text() == f"{x[0]:.3g}"
    page.focus(".setting")
    for z, key in enumerate(["Home", *["ArrowRight"] * (n - 1)]):
        page.keyboard.press(key)
        assert colouring(page).argmax() == 2 * z + 1 and close(drawn(page), patterns[z])
        shown = dict(text.split("\n") for text in page.locator(".answers div").all_inner_texts())
        for name, answers in expected.items():
            assert float(shown[name]) == pytest.approx(answers[z].item(), abs=0.051)


def test_a_graph_task_has_sliders_over_its_index_value_and_parameters(explore, random_model):
    task, n, slopes = cfinterp.tasks.Confounder(n_max=6), 4, [-1.0, 2.0]
    model, batch = random_model(task), task.sample(1, n=n)
    vary = task.settings(batch) | {"b": slopes}
    page = explore(plots.attention_explorer(model, batch, vary=vary, start=(0, 1)), width=800)
    assert page.locator(".variable option").all_text_contents() == ["index", "value", "b"]
    c, x, y = (batch.latents[name][0, :n] for name in "cxy")
    b, z, value = (batch.latents[name].flatten()[0] for name in ("b", "index", "value"))

    def expected(y, b, z, value):
        """Each argument has a row for each setting. Bayes is ridge regression on x and c."""
        y, z, value = y.expand(len(z), -1), z.long(), value.expand(len(z))
        examples = {"c": c.expand_as(y), "x": x.expand_as(y), "y": y}
        asked = task.prompt(examples=examples, z=z, value=value)
        _, intact, ablated = by_transformer_lens(model, asked, task.sample(128, 1, n), 0, 1)
        causes, factual = torch.stack([x, c]), y[range(len(z)), z]
        slope = torch.linalg.solve(causes @ causes.T + torch.eye(2), causes @ y.T)[0]
        assert (intact - ablated).abs().max() > 0.02
        return {"model": intact, "0.1 ablated": ablated, "factual": factual} | {
            name: factual + each * (value - x[z])
            for name, each in (("Bayes", slope), ("true answer", b))
        }

    values = page.locator(".first .token small").all_text_contents()
    assert values[1] == f"c {c[1]:.3g}\nx {x[1]:.3g}\ny {y[1]:.3g}"
    assert values[n:] == ["", f"{value:.3g}"]
    assert_lines(page, expected(y, b, torch.arange(n), value))
    page.select_option(".variable", label="value")
    values = torch.cat([vary["value"][:, 0], value[None]]).unique()
    assert_lines(page, expected(y, b, z.expand(len(values)), values))
    page.select_option(".variable", label="b")
    slopes = torch.tensor([*slopes, b]).sort().values
    assert_lines(page, expected(y + (slopes - b)[:, None] * x, slopes, z.expand(3), value))
    assert page.evaluate("document.documentElement.scrollWidth") <= 800


def test_two_explorers_in_a_notebooks_frame_keep_their_own_state(tmp_path, open_report):
    report, labels = plots.Report("Two"), ["a", '"&amp;', HOSTILE, "b", "a"]
    for patterns in (PATTERNS, PATTERNS.flip(0)):
        report.section("Heads", "", plots.Explorer.from_patterns(patterns, labels, start=(0, 0)))
    (tmp_path / "report.html").write_text(f"<!doctype html>{report._repr_html_()}", "utf-8")
    page = open_report(tmp_path)
    one, other = (page.frame_locator("iframe").locator(f"#figure-{i}.ready") for i in (1, 2))
    other.locator("[data-head='0.2']").click()
    assert close(drawn(one), PATTERNS[0, 0]) and close(drawn(other), PATTERNS[1, 2])
    assert other.locator(".first .token").all_text_contents() == labels
    assert [frame.evaluate("window.hacked") for frame in page.frames] == [None, None]


def test_texts_show_their_own_tokens_and_hugging_faces_attention(
    explore, pretrained, hugging_face_folder
):
    import transformers

    model, texts = pretrained("gpt2"), ["ab ab", "the cat, the cat."]
    page = explore(plots.attention_explorer(model, texts, start=(2, 1)))
    oracle = transformers.AutoModel.from_pretrained(
        hugging_face_folder("gpt2"), attn_implementation="eager"
    )
    for row, text in enumerate(texts):
        page.select_option(".prompt", str(row))
        ids = model.to_tokens(text)
        attentions = oracle(ids, output_attentions=True).attentions
        assert close(drawn(page), attentions[2][0, 1].detach())
        assert page.locator(".first .token").all_text_contents() == model.to_str_tokens(text)
    assert page.locator(".outcome").is_hidden()
    assert "3 layers of 4 heads" in repr(plots.Explorer.from_patterns(attentions))


def test_144_heads_on_four_prompts_of_64_tokens_take_under_10_mb(tmp_path):
    future = torch.full((64, 64), -torch.inf).triu(1)
    four_prompts = (torch.randn(4 * 12, 12, 64, 64, generator=seeded(0)) + future).softmax(-1)
    plots.Explorer.from_patterns(four_prompts).save(tmp_path / "page.html")
    assert (tmp_path / "page.html").stat().st_size < 9.5e6


def test_only_prompts_that_follow_from_their_latents_get_a_slider(random_model):
    task = cfinterp.tasks.Regression(dim=2, n_max=6)
    model = random_model(task, n_layers=1)

    def sliders(prompts):
        content = plots.attention_explorer(model, prompts, scores={}, shown=1)._content()
        return {each["name"]: each["settings"] for each in content["choices"][0]["sliders"]}

    mixed = task.sample(32)
    short = mixed[mixed.latents["n"] == 3]
    assert list(sliders(short)) == ["z", "x_cf"] and sliders(short)["z"] == ["0", "1", "2"]
    edited = short.replace(inputs=2 * short.inputs)
    assert sliders(edited) == {}
    with pytest.raises(InputError, match="can be varied"):
        plots.attention_explorer(model, edited, vary={"z": [0, 1]})


def test_prompts_of_several_lengths_are_ablated_with_the_mean_over_all_positions(regression):
    model, task = regression
    prompt = task.vary(task.sample(1, n=4), z=[0])
    explorer = plots.attention_explorer(model, prompt, scores={}, vary={"n": [2, 3]})
    (slider,) = explorer._content()["choices"][0]["sliders"]
    with hooks.ablate(model, [(0, 1)], mode="mean", reference=task.sample(128, 1, 4)):
        expected = hooks.predict(model, task.vary(prompt[[0] * 3], n=[2, 3, 4]))
    assert torch.allclose(torch.tensor(slider["ablated"][1]), expected, atol=2e-3)
    assert "at each position" not in slider["note"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"vary": {"zed": [0, 1]}}, "Unknown latent"),
        ({"vary": {"z": [0.5, 1]}}, "whole numbers"),
        ({"vary": {"beta": "high"}}, "list of settings"),
        ({"vary": {"beta": torch.linspace(0, 1, 10**5)}}, "an explorer holds"),
        ({"start": (3, 0)}, "start must be"),
        ({"vary": ["z"]}, "as a dict"),
        ({"shown": 0}, "at least 1"),
        ({"scores": SCORES, "vary": {}}, "at most one row"),
        ({"scores": SCORES[["layer", "head"]], "vary": {}}, "needs the columns"),
    ],
)
def test_bad_requests(regression, options, message):
    model, task = regression
    with pytest.raises(InputError, match=message):
        plots.attention_explorer(model, task.sample(1, n=4), **options)


def test_scores_before_the_softmax_are_refused():
    with pytest.raises(InputError, match="before the softmax"):
        plots.Explorer.from_patterns(PATTERNS.log())


def test_two_tables_of_the_same_kinds_are_both_kept():
    one = pd.concat([SCORES.assign(kind="induction"), SCORES.assign(kind="copying")])
    scores = {"clean": one, "corrupt": one.assign(score=-one["score"])}
    content = plots.Explorer.from_patterns(PATTERNS, scores=scores)._content()
    first = {column["name"]: column["values"][0] for column in content["scores"]}
    assert (first["clean: induction"], first["corrupt: induction"]) == (0.3, -0.3)


def test_settings_far_from_zero_stay_apart():
    run = cfinterp.load("regression", device="cpu")
    prompt, settings = run.task.sample(1, n=2), [20_000.5, 20_001.0, 20_002.0]
    explorer = plots.attention_explorer(run.model, prompt, scores={}, vary={"x_cf": settings})
    content = explorer._content()
    [slider] = content["choices"][0]["sliders"]
    assert [*map(float, slider["settings"][1:])] == settings
    assert "20002" in content["prompts"][slider["prompts"][-1]]["values"]


def test_zoom_is_shared_kept_and_reset_to_the_prompt_on_show(explore):
    run = cfinterp.load("repeat")
    prompts = run.task.sample(2, n=6)
    page = explore(plots.attention_explorer(run.model, prompts))
    page.check(".compare")

    def ranges():
        return page.locator(".map").evaluate_all("maps => maps.map(map => map.layout.xaxis.range)")

    whole, area = ranges(), page.locator(".first .map .nsewdrag")
    area.scroll_into_view_if_needed()
    box = area.bounding_box()
    page.mouse.move(box["x"] + 20, box["y"] + 20)
    page.mouse.down()
    page.mouse.move(box["x"] + 150, box["y"] + 150, steps=4)
    page.mouse.up()
    page.wait_for_function("document.querySelector('.explorer').explorer.state.zoom")
    zoomed = ranges()
    assert zoomed[0] == zoomed[1] != whole[0]
    page.select_option(".first .head-choice", "0")
    assert ranges() == zoomed
    page.wait_for_timeout(500)
    area.dblclick(force=True)
    page.wait_for_function("!document.querySelector('.explorer').explorer.state.zoom")
    assert ranges() == whole
    assert page.evaluate("document.querySelector('.explorer').explorer.state.kept") is None
