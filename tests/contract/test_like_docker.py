"""What programs that were written for Docker take for granted."""

import pytest
from e2b import CommandExitException

from tests.contract.test_invisible import copies
from tests.framework import toolbox
from tests.framework.sandboxes import create, sh
from tests.twins.twin import install_waits


@pytest.mark.smoke
def test_the_logout_script_changes_no_exit_code(sandbox):
    assert "clear_console" in sh(sandbox, "cat ~/.bash_logout; set -e; exit 0")
    with pytest.raises(CommandExitException) as failure:
        sh(sandbox, "set -e; exit 42")
    assert failure.value.exit_code == 42


@pytest.mark.core
@pytest.mark.parametrize("job", ["", "sleep 9999 &"])
def test_output_that_goes_through_a_slow_filter_is_kept(sandbox, job):
    assert sh(sandbox, f"exec > >(sleep 0.5; cat); {job} echo kept") == "kept"


@pytest.mark.parametrize(
    "job", ["sleep 9999", "tail -f /dev/null | cat", "yes | sleep 9999", "echo | sleep 9999"]
)
def test_a_background_job_does_not_hold_its_command_open(sandbox, job):
    assert sh(sandbox, f"{job} & echo started") == "started"


@pytest.mark.core
def test_names_low_ports_syslog_and_32_bit_programs_work_in_every_copy(cluster):
    sandbox = create(toolbox.add_to(cluster))
    install_waits(sandbox)
    sh(sandbox, "chmod +x /tmp/bin/*; sudo busybox syslogd -O /tmp/messages; sudo ln -s null /dev/mine")
    sh(sandbox, "until [ -S /dev/log ]; do sleep 0.02; done")

    for number, copy in enumerate(copies(sandbox)):
        assert sh(copy, "getent hosts ip6-localhost ip6-allnodes | cut -d' ' -f1") == "::1\nff02::1"
        assert sh(copy, "busybox httpd -p 80; busybox netstat -ltn | grep -c ':80 '") == "1"
        sh(copy, f"logger copy {number}; until grep -q 'copy {number}' /tmp/messages; do sleep 0.02; done")
        assert sh(copy, "/tmp/bin/waits32 1 poll; readlink /dev/mine") == "poll 0\nnull"


def test_only_root_reads_the_variables_without_a_token(sandbox):
    ask = "curl -so /dev/null -w '%{http_code} ' --local-port 600-700 127.0.0.1:49983/envs"
    assert sh(sandbox, f"{ask}; sudo {ask}").split() == ["401", "200"]


@pytest.mark.core
def test_free_follows_the_guests_use(sandbox):
    available = "free -m | awk '/Mem/ {print $7}'"
    script = f"{available}; head -c 100M /dev/zero >/dev/shm/fill; {available}; rm /dev/shm/fill"
    for copy in copies(sandbox):
        before, during = map(int, sh(copy, script).split())
        assert 70 < before - during < 130
