"""The docs' snippets, commands and links, the notebooks and the projects."""

import ast
import json
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys

import pytest

import evaluate
import predict
import train
from nanoslots import checkpoint, prepare, toy
from tests.helpers.pictures import picture
from tests.helpers.project import IN_CLONE, ROOT, copy_project, needs_dinov2
from tests.helpers.videos import write_video

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
TEXT = "\n".join(page.read_text("utf-8") for page in PAGES)
SCRIPTS = {"train": train, "evaluate": evaluate, "predict": predict}


SNIPPETS = re.findall(r"```python\n(.*?)```(?:\n\n```text\n(.*?)```)?", TEXT, re.DOTALL)  # with the output, if shown
NUMBER = r"-?\d+\.\d+"


@pytest.mark.parametrize("code, shown", SNIPPETS, ids=[code[-30:] for code, _ in SNIPPETS])
def test_snippets_run_and_print_what_the_page_shows(code, shown, monkeypatch, tmp_path, capsys):
    """They run in a folder with a photo and a clip, and any training is cut to a step."""
    if "predict.find" in code or "ViT(" in code:
        needs_dinov2()
    picture(tmp_path / "photo.jpg", 28, 28)
    write_video(tmp_path / "clip.mp4", toy.make_clip(0)["rgb"][:2])
    brief, fit = dict(steps=1, train_samples=2, val_samples=1, device="cpu"), train.fit
    monkeypatch.setattr(train, "fit", lambda **flags: fit(**flags | brief | dict(batch_size=2)))
    monkeypatch.setitem(prepare.DATASETS, "mine", None)  # a snippet fills it in, and the test's end removes it
    shutil.copytree(ROOT / "checkpoints", tmp_path / "checkpoints")
    monkeypatch.chdir(tmp_path)
    exec(code, {})
    if shown:  # another CPU may round differently
        printed = capsys.readouterr().out
        assert re.sub(NUMBER, "#", printed) == re.sub(NUMBER, "#", shown)
        ours, theirs = ([float(x) for x in re.findall(NUMBER, text)] for text in (printed, shown))
        assert ours == pytest.approx(theirs, abs=0.025)


QUOTES = re.findall(r"```py\n# (\w+\.py): (.*?)\n(.*?)```", TEXT, re.DOTALL)


@pytest.mark.parametrize("file, place, lines", QUOTES, ids=[place for _, place, _ in QUOTES])
def test_a_lesson_quotes_lines_that_are_in_the_file(file, place, lines):
    def bare(text):
        return [line.partition("  # ")[0].strip() for line in text.splitlines()]

    assert not set(bare(lines)) - set(bare((ROOT / file).read_text("utf-8")))


RECIPES = re.findall(r"```python\n(.*?)```", (ROOT / "docs/lessons/copying.md").read_text("utf-8"), re.DOTALL)
*RECIPES, LOADING = RECIPES


@pytest.mark.parametrize("code", RECIPES, ids=lambda code: re.search(r"from .*", code)[0])
def test_the_pieces_that_a_recipe_names_are_enough(code):
    line, file, names = re.search(r"(from (\w+) import (.*))", code).groups()
    tree = ast.parse((ROOT / f"{file}.py").read_text("utf-8"))
    is_import = ast.Import | ast.ImportFrom
    tree.body = [x for x in tree.body if isinstance(x, is_import) or getattr(x, "name", "") in names.split(", ")]
    exec(ast.unparse(tree) + "\n" + code.replace(line, ""), {"__name__": __name__})


@pytest.mark.parametrize("files", ["motok", "motok dinosaur data metrics train"])
def test_the_docs_load_the_shipped_motok_with_its_file_or_the_five_alone(files, tmp_path):
    code = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.DOTALL)[1]
    for name in files.split():
        shutil.copy(ROOT / f"{name}.py", tmp_path)
    (tmp_path / "checkpoints").mkdir()
    shutil.copy(ROOT / "checkpoints/motok.pt", tmp_path / "checkpoints")
    check = "\nimport sys, motok\nassert type(model) is motok.MoTok and 'nanoslots' not in sys.modules"
    subprocess.run(
        [sys.executable, "-E", "-c", (code if "train" in files else LOADING) + check], cwd=tmp_path, check=True
    )


def test_every_table_shows_the_recorded_figures():
    results = runpy.run_path(str(ROOT / "benchmarks/results.py"))
    for page in results["PAGES"]:
        text = page.read_text("utf-8")
        assert results["filled"](text) == text and "| not run" not in text


@pytest.mark.parametrize("script, flags", sorted(set(re.findall(r"\b(train|evaluate|predict)\.py( [^`\n#]*)", "\n".join(
    re.findall(r"(?:python|torchrun) [^`\n#]*", TEXT))))))  # fmt: skip
def test_commands_parse(script, flags, monkeypatch, tmp_path):
    class Parsed(Exception):
        pass

    def stop(*_, **__):
        raise Parsed

    saved = checkpoint.load(ROOT / "checkpoints/motok.pt") | {"optimizers": []}
    monkeypatch.setattr(train.start, "train", stop)
    monkeypatch.setattr(train, "check_resume", stop)
    for name in "score_run", "score_predictions":
        monkeypatch.setattr(evaluate, name, stop)
    monkeypatch.setattr(checkpoint, "load_model", stop)
    for place in train, train.start:
        monkeypatch.setattr(place, "read_checkpoint", lambda _: saved)
    with pytest.raises(Parsed):
        SCRIPTS[script].main([word for word in shlex.split(flags) if word != "--help"] + ["--device", "cpu"])


def test_links_lead_somewhere():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            file = page.parent / target if target else page
            assert file.exists(), f"{page.name}: {target}"
            if anchor:
                titles = re.findall(r"^#+ (.*)", file.read_text("utf-8"), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles], anchor


NO_ACCELERATOR = "import torch; torch.cuda.is_available = torch.backends.mps.is_available = lambda: False"
LABS = {
    "tutorial": (7, "motok.matched_loss is over_frames and all(RIGHT.values()) and 'none' in table"),
    "dinosaur": (4, "groups and decodes and builds and measures and len(scores['colours']) == 3"),
}


@pytest.mark.parametrize("lab", LABS)
def test_a_lab_installs_the_project_and_runs_with_its_solutions(lab, tmp_path):
    if lab == "dinosaur":
        needs_dinov2()
    exercises, in_use = LABS[lab]
    cells = json.loads((ROOT / f"docs/{lab}.ipynb").read_text("utf-8"))["cells"]
    script = [NO_ACCELERATOR]  # each solution stands after its exercise's check, which is then run again
    for cell in cells:
        text = "".join(cell["source"])
        if cell["cell_type"] == "code":
            script.append(text)
        elif "<summary>Solution" in text:
            script += [text.split("```")[1].removeprefix("python"), script[-1]]
    script.append(f"assert Path(train.__file__).parent.samefile(CLONE) and {in_use}")
    if lab == "tutorial":  # as in a clone
        copy_project(tmp_path / "nanoslots")
        script.append("assert Path('five_files/runs/motok_toy/metrics.json').exists()")
    else:  # as on Colab, where the address is all that a student sets
        copy_project(tmp_path / "remote")
        for command in "init", "add .", "-c user.name=test -c user.email=test@example.com commit -m all":
            subprocess.run(["git", *command.split()], cwd=tmp_path / "remote", check=True, capture_output=True)
        script[1] = script[1].replace('REPOSITORY = ""', f"REPOSITORY = {str(tmp_path / 'remote')!r}")
    (tmp_path / "notebook.py").write_text("\n".join(script), "utf-8")
    pip = {"PIP_TARGET": str(tmp_path / "site"), "PIP_NO_DEPS": "1", "PIP_NO_INDEX": "1", "PIP_NO_BUILD_ISOLATION": "0"}
    settings = os.environ | pip | {"PYTHONPATH": str(tmp_path / "site"), "NANOSLOTS_STEPS": "2"}
    said = subprocess.check_output([sys.executable, "notebook.py"], cwd=tmp_path, env=settings, text=True)
    assert re.findall("not yet|right!", said) == ["not yet", "right!"] * exercises


@pytest.mark.parametrize("lab", LABS)
def test_a_lab_keeps_small_outputs_with_no_local_path(lab):
    text = (ROOT / f"docs/{lab}.ipynb").read_text("utf-8")
    outputs = [output for cell in json.loads(text)["cells"] for output in cell.get("outputs", [])]
    printed = "".join("".join(output.get("text", "")) for output in outputs)
    assert "mbo" in printed.lower() and not re.search(r"(^|\s)(/\w|\w:\\)", printed)
    assert sum("data" in output for output in outputs) >= 3 and len(text) < 400_000


@pytest.mark.parametrize(
    "name, row, figure", [("tie_slots", "Tied", "compare"), ("future_slots", "predicted", "future")]
)
def test_a_project_ends_in_a_table_and_a_figure(name, row, figure, tmp_path, monkeypatch, capsys):
    script = ROOT / f"docs/projects/{name}.py"
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [name, "--steps", "2"])
    runpy.run_path(str(script), run_name="__main__")
    assert re.search(rf"^\| {row}.*\| \d+\.\d", capsys.readouterr().out, re.MULTILINE)
    assert list(tmp_path.glob(f"runs/*/{figure}.png")) and len(script.read_text("utf-8").splitlines()) < 100


def test_the_docs_example_runs_as_a_bare_script_under_spawn(tmp_path):
    code = re.search(r"```python\n(import train.*?)```", (ROOT / "docs/training.md").read_text("utf-8"), re.DOTALL)[1]
    code = code.replace("steps=600", "steps=1, workers=1, train_samples=2, val_samples=1, device='cpu'")
    (tmp_path / "mine.py").write_text(
        f"import multiprocessing\nmultiprocessing.set_start_method('spawn', True)\n{code}"
    )
    said = subprocess.check_output([sys.executable, "mine.py"], cwd=tmp_path, env=os.environ | IN_CLONE, text=True)
    assert said.count("motok on toy") == 1 and "FG-ARI" in said
