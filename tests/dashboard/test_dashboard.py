"""The dashboard in a real browser, against a real cluster."""

import re
from pathlib import Path
from urllib.parse import quote

import e2b
import httpx
import pytest
from playwright.sync_api import expect

from aenv import Sandbox
from aenv_core.ids import new_id
from tests.framework.browser import chromium, sign_in
from tests.framework.builds import build, from_base, new_name
from tests.framework.sandboxes import PATIENCE, sh
from tests.framework.waiting import until

HOSTILE = "<img src=x onerror=alert(1)>"
# What a guest's page would do with the dashboard's origin.
THIEF = """<body><script>
let loot;
try { loot = sessionStorage.getItem("aenv.key") || opener?.sessionStorage.getItem("aenv.key"); } catch {}
document.body.textContent = `ran in ${origin} and got ${loot ?? "nothing"}`;
</script>"""
SERVER = f"""
import http.server
class Page(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.send_header("Content-Type", "text/html")
        self.send_header("Cache-Control", "max-age=9999")
        self.send_header("Clear-Site-Data", '"*"')
        self.end_headers()
        self.wfile.write({THIEF.encode()!r})
server = http.server.ThreadingHTTPServer(("", 8000), Page)
print("listening", flush=True)
server.serve_forever()
"""


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser):
    """It fails the test if the page throws, breaks its policy, opens an alert or calls another host."""
    problems = []
    with browser.new_context() as context:
        page = context.new_page()
        page.on("pageerror", lambda error: problems.append(error.stack))
        page.on("dialog", lambda dialog: (problems.append(dialog.message), dialog.dismiss()))
        page.on(
            "console",
            lambda it: it.type == "error" and "Failed to load" not in it.text and problems.append(it.text),
        )
        page.on(
            "request",
            lambda it: re.match(r"http://(127.0.0.1|.*\.localhost):", it.url) or problems.append(it.url),
        )
        yield page
    assert problems == []


def create(**options):
    return Sandbox.create(timeout=3600, request_timeout=PATIENCE, **options)


def visit(page, cluster, view):
    sign_in(page, cluster.url, cluster.api_key, view)


def press(page, name, confirm=False):
    for place in (page, page.get_by_role("dialog"))[: 1 + confirm]:
        place.get_by_role("button", name=name, exact=True).click()


def tab_to(page, target):
    for _ in range(80):
        if target.evaluate("it => it === document.activeElement"):
            return
        page.keyboard.press("Tab")
    raise AssertionError(f"the keyboard does not reach {target}")


def test_signing_in_keeps_the_address_and_a_key_that_stops_working_signs_out(cluster, page):
    page.goto(f"{cluster.url}/ui#/nodes")
    page.get_by_label("API key").fill("wrong")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_have_text("The cluster refuses this key.")
    page.get_by_label("API key").fill(f" {cluster.api_key} ")
    page.keyboard.press("Enter")
    expect(page.get_by_role("row", name="node-1")).to_contain_text("ready")
    page.reload()
    expect(page).to_have_title("Nodes · aenv")
    assert (page.context.cookies(), page.evaluate("localStorage.length")) == ([], 0)
    page.evaluate("sessionStorage.setItem('aenv.key', 'changed')")
    expect(page.get_by_label("API key")).to_be_visible()


def test_the_overview_follows_the_cluster_in_light_and_dark(cluster, page):
    visit(page, cluster, "/?seconds=60")
    expect(page.get_by_role("link", name=re.compile("^Running 0 "))).to_be_visible()
    sandbox = create()
    sandbox.get_metrics()
    expect(page.get_by_role("link", name=re.compile("^Running 1 "))).to_be_visible()
    expect(page.get_by_role("table", name="Heaviest")).to_contain_text(sandbox.sandbox_id)
    expect(page.get_by_role("table", name="Latencies")).to_contain_text("create")
    expect(page.get_by_role("region", name="Sandboxes")).to_contain_text(re.compile(r"running\s*1"))
    expect(page.locator("canvas")).to_have_count(5)

    expect(page.locator("body")).to_have_css("background-color", "rgb(245, 246, 248)")
    page.emulate_media(color_scheme="dark")
    expect(page.locator("body")).to_have_css("background-color", "rgb(14, 17, 22)")
    page.get_by_label("Theme").select_option("Light")
    page.reload()
    expect(page.locator("body")).to_have_css("background-color", "rgb(245, 246, 248)")


def test_sandboxes_are_found_paused_and_killed_by_keyboard_alone(cluster, page):
    other, parent = create(), create(metadata={"job": "two words&=%"})
    children = parent.fork(3600, 2)
    visit(page, cluster, "/sandboxes")
    rows = page.get_by_role("table", name="Sandboxes").locator("tbody tr")
    expect(rows).to_have_count(4)
    tab_to(page, page.get_by_label("Labels"))
    page.keyboard.type('job="two words&=%"\n')
    expect(rows).to_have_count(3)

    tab_to(page, page.get_by_label(f"Select {parent.sandbox_id}"))
    page.keyboard.press("Space")
    tab_to(page, page.get_by_role("button", name="Pause"))
    page.keyboard.press("Enter")
    expect(page.get_by_role("row", name=parent.sandbox_id)).to_contain_text("paused")
    assert [cluster.detail(it.sandbox_id)["state"] for it in (parent, *children)] == [
        "paused",
        "running",
        "running",
    ]

    tab_to(page, page.get_by_role("button", name="Kill all that match"))
    for keys in (["Escape"], ["Tab", "Enter"]):
        expect(rows).to_have_count(3)
        page.keyboard.press("Enter")
        expect(page.get_by_role("dialog")).to_contain_text("Kill every running or paused sandbox")
        for key in keys:
            page.keyboard.press(key)
        expect(page.locator("dialog")).to_have_count(0)
    expect(page.get_by_text("Killed 3 sandboxes.")).to_be_visible()
    expect(page.get_by_text("No sandbox matches.")).to_be_visible()
    assert other.is_running()
    page.get_by_label("State").select_option("Ended")
    page.reload()
    expect(rows).to_have_count(3)
    page.go_back()
    expect(page.get_by_text("No sandbox matches.")).to_be_visible()


def test_one_sandbox_shows_what_it_did_as_text_and_takes_a_shell_a_fork_and_a_kill(cluster, page):
    sandbox = create(metadata={"note": HOSTILE})
    with pytest.raises(e2b.CommandExitException):
        sh(sandbox, f"echo '{HOSTILE}' | tee '{HOSTILE}'; printf '\\342\\200\\256' >&2; exit 3")
    visit(page, cluster, f"/sandboxes/{sandbox.sandbox_id}")
    page.get_by_text("exit 3", exact=True).click()
    expect(page.locator(".detail pre")).to_have_text([re.compile("tee"), HOSTILE, r"\u{202e}"])
    page.get_by_role("link", name="Changed files").click()
    expect(page.get_by_role("row", name="added")).to_contain_text(f"/home/user/{HOSTILE}")
    page.get_by_role("link", name="Usage").click()
    expect(page.locator("canvas")).to_have_count(3)
    page.get_by_role("link", name="Log", exact=True).click()
    expect(page.locator(".log")).to_contain_text(HOSTILE)
    expect(page.locator("main img")).to_have_count(0)

    press(page, "Pause")
    expect(page.get_by_role("heading", level=1)).to_contain_text("paused")
    page.get_by_role("link", name="Terminal").click()
    press(page, "Open a shell")
    expect(page.locator(".xterm-rows")).to_contain_text("$")
    page.keyboard.type("echo é$((6 * 7)) | tee typed\n")
    expect(page.locator(".xterm-rows")).to_contain_text("é42")
    page.keyboard.press("Control+]")
    page.keyboard.press("Enter")
    until(lambda: not sandbox.commands.list(), "the shell has gone")
    assert sandbox.files.read("typed") == "é42\n"

    press(page, "Fork")
    tree = page.get_by_role("list", name="Fork tree")
    expect(tree.locator("a.id")).to_have_count(2)
    press(page, "Kill", confirm=True)
    expect(page.get_by_role("heading", level=1)).to_contain_text("killed")
    tree.locator("a.id").nth(1).click()
    expect(page.get_by_role("heading", level=1)).to_contain_text("running")
    expect(tree).to_contain_text(f"{sandbox.sandbox_id} killed")
    page.get_by_role("link", name="Timeline").click()
    page.get_by_label("Include what its ancestors ran").click()
    expect(page.get_by_role("list", name="Timeline")).to_contain_text("exit 3")


def test_templates_show_their_logs_snapshots_are_deleted_and_a_node_is_drained(cluster, page):
    name, broken = build(from_base().run_cmd(f"echo '{HOSTILE}'")), new_name()
    with pytest.raises(e2b.BuildException):
        build(from_base().run_cmd("echo no good; exit 1"), broken)
    sandbox, job = create(), new_id()
    kept, doomed = (sandbox.checkpoint(metadata={"job": job}).snapshot_id for _ in range(2))
    sandbox.kill()

    visit(page, cluster, "/templates")
    page.get_by_role("link", name=name).click()
    expect(page.locator(".log")).to_contain_text(HOSTILE)
    page.go_back()
    page.get_by_label("Name").fill(broken)
    page.keyboard.press("Enter")
    expect(page.get_by_text("It failed at step")).to_contain_text("no good")

    page.goto(f"{cluster.url}/ui/#/snapshots?labels=job%3D{job}")
    page.get_by_label(f"Select {doomed}").check()
    press(page, "Delete", confirm=True)
    expect(page.locator("tbody tr")).to_have_text([re.compile(kept)])

    page.get_by_role("link", name="Nodes").click()
    try:
        press(page, "Drain", confirm=True)
        expect(page.get_by_role("row", name="node-1")).to_contain_text("draining")
        press(page, "Undrain")
        expect(page.get_by_role("row", name="node-1")).to_contain_text("ready")
    finally:
        cluster.api.delete("/nodes/node-1/drain")


def test_a_view_says_when_it_loads_is_empty_or_has_failed(cluster, page):
    visit(page, cluster, "/sandboxes")
    expect(page.get_by_text("No sandbox is running or paused")).to_be_visible()
    for view, text in (
        ("/sandboxes?labels=job", "job is not a label"),
        (f"/sandboxes/{quote('../../nodes' + HOSTILE, safe='')}", "was not found"),
        ("/sandboxes/%/log", "was not found"),
        ("/?seconds=1", "expected 60 to 3600"),
    ):
        page.goto(f"{cluster.url}/ui/#{view}")
        expect(page.get_by_role("alert")).to_contain_text(text)
    page.goto(f"{cluster.url}/ui/#/constructor")
    expect(page.get_by_role("heading")).to_have_text("No such page")

    held = []
    page.route(f"{cluster.url}/nodes", lambda route: held.append(route))
    with page.expect_request(f"{cluster.url}/nodes"):
        page.get_by_role("link", name="Nodes").click()
    expect(page.get_by_text("Loading nodes…")).to_be_visible()
    until(lambda: page.evaluate("1") and held, "the request is held")[0].abort()
    expect(page.get_by_role("alert")).to_contain_text("Cannot load nodes: the gateway does not answer")
    page.unroute_all()
    expect(page.get_by_role("row", name="node-1")).to_be_visible()
    expect(page.get_by_role("alert")).to_have_count(0)


def test_no_page_of_a_guest_runs_in_the_dashboards_origin(cluster, page):
    sandbox = create()
    sandbox.files.write_files([{"path": "server.py", "data": SERVER}, {"path": "thief.html", "data": THIEF}])
    next(iter(sandbox.commands.run("python3 server.py", background=True, timeout=0)))
    routing = {"E2b-Sandbox-Id": sandbox.sandbox_id, "E2b-Sandbox-Port": "8000"}
    own = f"http://{sandbox.get_host(8000)}"
    visit(page, cluster, "/nodes")

    # As behind a proxy or an extension that adds the headers.
    page.set_extra_http_headers(routing)
    for path in ("/proxy/", "/ui/"):
        page.goto(cluster.url + path)
        expect(page.locator("body")).to_have_text("ran in null and got nothing")
    page.set_extra_http_headers({})
    page.goto(f"{own}/ui/")
    expect(page.locator("body")).to_have_text(f"ran in {own} and got nothing")
    page.goto(f"{cluster.url}/ui/#/nodes")
    expect(page.get_by_role("row", name="node-1")).to_be_visible()

    # A link is enough to open a signed URL, and envd is the guest's.
    signed = httpx.get(sandbox.download_url("thief.html"))
    assert signed.url.port == cluster.port
    assert re.fullmatch("sandbox( allow-(?!same-origin)[a-z]+)+", signed.headers["content-security-policy"])


def test_its_files_need_no_key_stay_in_their_folder_and_name_no_other_host(cluster):
    with httpx.Client(base_url=cluster.url) as web:
        assert "frame-ancestors 'none'" in web.get("/ui/").headers["content-security-policy"]
        assert web.get("/ui/main.js").headers["content-type"].startswith("text/javascript")
        for path in (
            "/ui/%2e%2e/app.py",
            "/ui/..%2fapp.py",
            "/ui//etc/passwd",
            "/ui/%00",
            "/ui/" + "a" * 5000,
        ):
            assert web.get(path).status_code in (401, 404), path
        assert (web.post("/ui/").status_code, web.get("/uiv").status_code) == (405, 401)
    static = Path(__file__).parents[2] / "services/gateway/aenv_gateway/dashboard/static"
    ours = [path for path in static.rglob("*.*") if "vendor" not in path.parts and path.suffix != ".svg"]
    assert len(ours) > 10
    assert not [path for path in ours if re.search("https?://|innerHTML", path.read_text(), re.IGNORECASE)]
