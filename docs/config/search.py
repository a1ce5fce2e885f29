"""MkDocs hooks that add search.js to the site, with the theme's search worker inside it."""

import json
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig

SCRIPT = "assets/javascripts/search.js"


def on_config(config: MkDocsConfig) -> None:
    # This replaces the script that the offline plugin would load from a CDN.
    config.extra["polyfills"] = [SCRIPT]


def on_post_build(config: MkDocsConfig) -> None:
    site = Path(config.site_dir)
    [worker] = site.glob("assets/javascripts/workers/search.*.min.js")
    source = json.dumps(worker.read_text(encoding="utf-8"))
    script = Path(__file__).with_suffix(".js").read_text(encoding="utf-8")
    (site / SCRIPT).write_text(f"{script}\nconst workerSource = {source};\n", encoding="utf-8")
