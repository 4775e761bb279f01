import pytest
import torch
import transformers

from cfinterp import InputError, hooks
from cfinterp.experiments import read_conllu

CONLLU = "# text = don't go\n1-2\tdon't\t_\t_\n1\tdo\tdo\tAUX\t_\n2\tn't\tnot\tPART\t_\n2.1\tx\t_\t_\n3\tgo\tgo\tVERB\t_\n"


def test_the_abducted_noise_is_readable_only_after_training(study, open_report):
    result = study("latent_probes", "--prompts", 1000, "--n", 12)
    table = result["probes"]
    best = (
        table.query("target == 'u_z_minus_theta' and position == 'query'")
        .groupby("model")["score"]
        .max()
    )
    assert best["trained"] > 0.6 and best["untrained"] < 0.2 and "theta" in set(table["target"])
    assert "u_z_minus_theta first becomes readable" in open_report(result.folder).inner_text(
        ".findings"
    )


def test_latent_causal_probing(study, open_report):
    result = study("latent_causal_probing", "--scale", "smoke")
    table = result["mediation"]
    assert (table["mediated"] - table["accuracy"] + table["baseline_accuracy"]).abs().max() < 1e-5
    assert (
        set(table["baseline"]) == {"cycle", "swap_move_left", "swap_turns"}
        and table["effect"].notna().any()
    )
    assert result.figures["untrained_positive_verdicts"] == 0
    viewer = open_report(result.folder).locator(".plotly-graph-div").last
    drawn = "JSON.stringify(d.data.map(t => t.z))"
    state = [viewer.element_handle(), viewer.evaluate(f"d => {drawn}")]
    viewer.locator(".slider-rail-touch-rect").click()
    assert viewer.page.wait_for_function(f"([d, before]) => {drawn} !== before", arg=state)


@pytest.mark.parametrize("kind", ["bert", "llama"])
def test_word_vectors_are_the_mean_of_hugging_faces_own_states(
    pretrained, hugging_face_folder, kind
):
    lens = pretrained(kind)
    vectors = hooks.word_vectors(lens, [["ab", "cde", "."], ["z"]])
    with pytest.raises(InputError, match="list of words"):
        hooks.word_vectors(lens, ["ab cde"])
    with torch.random.fork_rng(), torch.no_grad():
        model = transformers.AutoModel.from_pretrained(hugging_face_folder(kind))
        ids = lens.tokenizer("ab cde .", return_tensors="pt")["input_ids"]
        states = model(ids, output_hidden_states=True).hidden_states
    for layer, ours in enumerate(list(vectors.values())[:3]):
        assert len(ours) == 4 and torch.allclose(ours[1], states[layer][0, 3:6].mean(0), atol=1e-4)


def test_pos_probing_says_that_it_used_the_sample(study, hugging_face_folder):
    result = study("pos_probing", "--model", hugging_face_folder("bert"))
    assert "built-in sample" in result.words and set(result["probes"]["control_kind"]) == {
        "control_task"
    }
    rows = result["probes"].drop_duplicates("layer")
    assert dict(zip(rows["layer"], rows["after"], strict=True)) == {
        0: "embedding",
        1: "layer 0",
        2: "layer 1",
        3: "layer 2",
    }


def test_conllu_files(tmp_path):
    file = tmp_path / "a.conllu"
    file.write_bytes(("\ufeff" + CONLLU + " \n\n" + CONLLU.rstrip()).replace("\n", "\r\n").encode())
    assert read_conllu(file) == [(("do", "n't", "go"), ("AUX", "PART", "VERB"))] * 2
    for text, message in (
        (CONLLU.replace("VERB", "_"), "line 6.*no UPOS"),
        (CONLLU + CONLLU, "line 9: expected word 4"),
        ("Plain text.", "line 1 is not CoNLL-U"),
    ):
        file.write_text(text)
        with pytest.raises(InputError, match=message):
            read_conllu(file)


def test_the_treebank_has_its_known_size(test_data):
    sentences = read_conllu(test_data / "ud_ewt/en_ewt-ud-dev.conllu")
    assert len(sentences) == 2001 and len({tag for each in sentences for tag in each.tags}) == 17
