"""Tests that run the manual's examples exactly as printed, and check its links."""

import json
import pkgutil
import re
import shlex
import shutil
import subprocess
import sys
import threading

import msgpack
import numpy as np
import pytest
import zmq

from tests.support.paths import EXAMPLES, ROOT
from turnlink.bridge import Parameter, SimulatorServer
from turnlink.learner import Constant, Signature
from turnlink.learner.rollout.episode_runner import EpisodeRunner
from turnlink.learner.trajectories.schedule import Schedule
from turnlink.simulator import load_scenario
from turnlink.workflows import load_study

MANUAL_PAGES = sorted((ROOT / "docs").glob("*.md"))
TUTORIAL_PAGE = ROOT / "docs/tutorial.md"
PROTOCOL_PAGE = ROOT / "docs/protocol.md"
OPPONENTS_PAGE = ROOT / "docs/opponents.md"
EXAMPLE_SOURCES = {path.read_text(encoding="utf-8") for path in EXAMPLES.rglob("*.py")}


def read_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S)


def collect_code_block_params(language, pages=MANUAL_PAGES, marks=()):
    """Return a pytest parameter for each code block of `language` in `pages`."""
    return [
        pytest.param(code_block, id=f"{page.stem}-{index}", marks=marks)
        for page in pages
        for index, code_block in enumerate(read_code_blocks(page, language))
    ]


def read_heading_anchors(page):
    """Return the anchor that GitHub generates for each heading of `page`."""
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.M)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def build_tutorial_script():
    """Join the tutorial's commands into one script, which also reduces the budgets and writes the reader's rules."""
    init_commands, *remaining_commands = read_code_blocks(TUTORIAL_PAGE, "sh")
    sed_script = "s/^budget: .*/budget: 1500/; s/^repeats: .*/repeats: 1/; s/^test_episodes: .*/test_episodes: 20/"
    quoted_rules = shlex.quote(read_code_blocks(TUTORIAL_PAGE, "text")[0])
    commands = [
        init_commands,
        f"sed -i.old '{sed_script}' first/study.yaml",
        f"echo {quoted_rules} > mine.txt",
        *remaining_commands,
    ]
    # The last command runs a study with an opponent, which needs an even smaller budget.
    return "\n".join(commands).rstrip() + " --set budget=30"


@pytest.fixture
def working_directory(tmp_path):
    """A copy of the Python example, whose files some code blocks use."""
    return shutil.copytree(EXAMPLES / "python", tmp_path / "work")


@pytest.mark.parametrize("yaml_text", collect_code_block_params("yaml"))
def test_yaml_blocks_load_as_study_or_scenario(yaml_text, working_directory):
    if "method: sb3" in yaml_text:
        pytest.importorskip("stable_baselines3")
    path = working_directory / "example.yaml"
    path.write_text(yaml_text, encoding="utf-8")
    if yaml_text.startswith(("scenario", "simulator")):
        assert load_study(path).trained_learners
    else:
        assert load_scenario(path).build_description()


@pytest.mark.slow
@pytest.mark.parametrize(
    "script",
    [
        pytest.param(build_tutorial_script(), id="tutorial", marks=pytest.mark.extended),
        *collect_code_block_params(
            "sh", [page for page in MANUAL_PAGES if page not in (TUTORIAL_PAGE, OPPONENTS_PAGE)]
        ),
        *collect_code_block_params("sh", [OPPONENTS_PAGE], pytest.mark.extended),
    ],
)
def test_shell_commands_succeed(script, working_directory):
    process = subprocess.run(["bash", "-ec", script], cwd=working_directory, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr


@pytest.mark.slow
@pytest.mark.parametrize("source", collect_code_block_params("python"))
def test_python_programs_succeed_or_match_example_file(source, working_directory):
    if source in EXAMPLE_SOURCES:
        return  # The example files have their own tests.
    process = subprocess.run([sys.executable, "-c", source], cwd=working_directory, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr


def read_protocol_messages():
    return [bytes.fromhex(hex_block) for hex_block in read_code_blocks(PROTOCOL_PAGE, "hex")]


def test_protocol_hex_blocks_decode_to_json_blocks():
    json_blocks = read_code_blocks(PROTOCOL_PAGE, "json")
    for message, expected_json in zip(read_protocol_messages(), json_blocks, strict=True):
        decoded_json = json.dumps(msgpack.unpackb(message), default=lambda raw_bytes: f"bytes {raw_bytes.hex()}")
        assert decoded_json == expected_json.strip()


def test_server_reproduces_documented_protocol_exchange():
    messages = read_protocol_messages()
    server = SimulatorServer(deadline=60)
    scores = []

    def run_learner():
        with server:
            policy = Constant(Signature({"r": Parameter(1, 0, 1)}), np.array([0.5]))
            scores.extend(EpisodeRunner(server).run_episodes(policy, Schedule(np.array([7]))).outcomes["score"])

    learner_thread = threading.Thread(target=run_learner)
    learner_thread.start()
    with zmq.Context() as context, context.socket(zmq.REQ) as socket:
        socket.connect(server.endpoint)
        for request, expected_reply in zip(messages[::2], messages[1::2], strict=True):
            socket.send(request)
            assert socket.recv() == expected_reply
    learner_thread.join()
    assert scores == [3]


@pytest.mark.parametrize("page", [ROOT / "README.md", *MANUAL_PAGES], ids=lambda page: page.stem)
def test_links_resolve_to_existing_files_and_headings(page):
    for relative_path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target_path = page.parent / relative_path if relative_path else page
        assert target_path.exists()
        if anchor:
            assert anchor in read_heading_anchors(target_path)


@pytest.mark.parametrize("page", MANUAL_PAGES, ids=lambda page: page.stem)
def test_documented_import_paths_resolve(page):
    pattern = r"`(turnlink\.(?:bridge|learner|rules|simulator|workflows)[\w.]*)[`(]"
    for import_path in re.findall(pattern, page.read_text(encoding="utf-8")):
        assert pkgutil.resolve_name(import_path) is not None
