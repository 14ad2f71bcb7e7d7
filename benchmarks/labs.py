"""Run a lab with its solutions, and store the outputs in the notebook.

python benchmarks/labs.py docs/tutorial.ipynb
"""

import ast
import base64
import io
import json
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from PIL import Image


def run(code: str, names: dict[str, Any]) -> list[dict[str, Any]]:
    """A cell's outputs: what it prints, and the picture that its last line gives."""
    tree, picture = ast.parse(code), None
    last = tree.body.pop() if isinstance(tree.body[-1], ast.Expr) else None
    with redirect_stdout(io.StringIO()) as printed:
        exec(ast.unparse(tree), names)
        if last:
            picture = eval(ast.unparse(last), names)

    outputs: list[dict[str, Any]] = []
    if printed.getvalue():
        outputs.append({"output_type": "stream", "name": "stdout", "text": printed.getvalue().splitlines(True)})
    if isinstance(picture, Image.Image):
        jpeg = io.BytesIO()
        picture.convert("RGB").save(jpeg, "JPEG", quality=75)
        content = {"image/jpeg": base64.b64encode(jpeg.getvalue()).decode()}
        outputs.append({"output_type": "display_data", "data": content, "metadata": {}})
    return outputs


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    path = Path(sys.argv[1]).resolve()
    notebook = json.loads(path.read_text("utf-8"))
    names: dict[str, Any] = {"__name__": "__main__"}
    check = ""
    for cell in notebook["cells"]:
        text = "".join(cell["source"])
        if "<summary>Solution" in text:  # a solution stands after its check, which keeps no output
            run(text.split("```")[1].removeprefix("python"), names)
            print(run(check, names)[0]["text"][0], end="")
        elif " = checks." in text:
            check = text
        elif cell["cell_type"] == "code":
            cell["outputs"] = run(text, names)
    path.write_text(json.dumps(notebook, indent=1, ensure_ascii=False) + "\n", "utf-8")
