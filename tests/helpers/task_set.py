"""Harbor tasks in the shape of published ones: each is a Dockerfile on the base `task-base`, and names no image."""

import collections
from dataclasses import dataclass, field

from harness import read_rollouts
from harness.testing import ScriptedServer, tool_call
from tests.helpers.harbor import write_task
from tests.helpers.support import ANY_GAP, metrics, run_command

BASE = "task-base"
BOB = "RUN echo 'bob:*:1000:1001::/home/bob:/bin/sh' >> /etc/passwd && mkdir /home/bob && chown bob /home/bob"
ANSWER = "grep -qx 42 /app/answer"
REWARD = "/logs/verifier/reward"


@dataclass
class Task:
    dockerfile: str
    grader: str
    solution: str
    settings: str = ""
    files: dict = field(default_factory=dict)
    needs_debian: bool = False


TASKS = {
    "copied-files": Task(
        "ARG NAME=data\nENV SOURCE=/opt/$NAME\nCOPY . /opt/data/\nRUN rm /bin/vi; test ! -e /opt/data/answer",
        f"{ANSWER} && test ! -e /bin/vi",
        "expr $(cat $SOURCE/half) \\* 2 > answer",
        files={"environment/half": "21", "environment/answer": "42", "environment/.dockerignore": "answer"},
    ),
    "stages": Task(
        f"RUN echo 42 > /made\nFROM {BASE}\nWORKDIR /app\nCOPY --from=0 --chown=7:8 /made /seed\n"
        "RUN <<END\ncat > /script <<'INNER'\nfrom x import y\nINNER\nEND",
        f"{ANSWER} && [ $(stat -c %u:%g /seed) = 7:8 ] && grep -qx 'from x import y' /script && test ! -e /made",
        "cp /seed answer",
    ),
    "owners": Task(
        f"{BOB}\nRUN echo 42 > /app/secret && chmod 600 /app/secret",
        "su bob -c 'grep -qx 42 /app/secret' && [ $(stat -c %a secret) = 600 ]",
        "chown bob secret",
    ),
    "agent-user": Task(
        f"{BOB}\nRUN chmod 777 /app && touch /app/roots",
        "[ \"$(cat who)\" = '1000 /home/bob' ] && [ $(id -u) = 0 ] && [ ! -s roots ]",
        "echo $(id -u) $HOME > who; echo mine > roots",
        '[agent]\nuser = "bob"',
    ),
    "image-user": Task(
        f"{BOB}\nRUN echo 'team:x:70:bob' >> /etc/group && chgrp 70 /app && chmod 770 /app\nUSER bob\nRUN touch built",
        "[ $(id -u) = 5 ] && [ $(stat -c %u /tests/test.sh) = 0 ] && grep -qx '1000 1000' /tmp/owners",
        "touch solved && echo $(stat -c %u built solved) > /tmp/owners",
        "[verifier]\nuser = 5",
    ),
    "port": Task(
        "EXPOSE 80",
        "busybox wget -qO- http://localhost/answer | grep -qx 42",
        "echo 42 > answer; busybox httpd -p 80 -h /app",
    ),
    "entrypoint": Task(
        'COPY --chmod=755 start /\nENTRYPOINT ["/start"]\nCMD ["false"]',
        ANSWER,
        "busybox wget -qO answer http://127.0.0.1:8000/value",
        '[environment.env]\nVALUE = "42"',
        {
            "environment/start": "#!/bin/sh\nmkdir /srv/w -p; echo $VALUE > /srv/w/value\n"
            '(sleep 1.5; busybox httpd -p 8000 -h /srv/w) &\nexec "$@"\n'
        },
    ),
    "healthchecks": Task(
        "HEALTHCHECK CMD test -e /seen || ! touch /seen",
        ANSWER,
        "test -e /seen && test -e /twice && echo 42 > answer",
        '[environment.healthcheck]\ncommand = "[[ -e /twice ]] || ! touch /twice"\ninterval_sec = 0.1',
    ),
    "shebang": Task(
        "",
        "",
        "#!/bin/sh\necho 42 > answer",
        files={"tests/test.sh": f"#!/bin/bash -e\necho 0 > {REWARD}.txt\n{ANSWER}\necho 1 > {REWARD}.txt\n"},
    ),
    "boolean": Task(
        "",
        "",
        "echo $VALUE > /logs/artifacts/answer",
        '[solution.env]\nVALUE = "42"',
        {
            "tests/test.sh": "grep -qx 42 /logs/artifacts/answer && ok=true || ok=false\n"
            f'echo "{{\\"reward\\": $ok}}" > {REWARD}.json; echo 0.5 > {REWARD}.txt\n'
        },
    ),
    "folders": Task(
        "RUN echo 42 > /tmp/left && rm -r /home && mkdir /home\nVOLUME /data\nENV PATH=/opt/bin:$PATH",
        "grep -qx 42 /data/answer && [ $PWD = /srv/work ] && [ ${PATH%%:*} = /opt/bin ]",
        "cp /tmp/left /data/answer",
        '[environment]\nworkdir = "/srv/work"\nmemory = "1G"',
    ),
    "own-verifier": Task(
        f"{BOB}\nRUN chown bob /app\nUSER bob",
        f"{ANSWER} && test -e /checker && test ! -e /app/other && [ $(cat /logs/artifacts/who) = 0 ]",
        "echo 42 | tee answer other",
        'artifacts = ["/app/answer"]\n[verifier]\nenvironment_mode = "separate"\n'
        '[[verifier.collect]]\ncommand = "id -u > /logs/artifacts/who; false"\nuser = "root"',
        {"tests/Dockerfile": f"FROM {BASE}\nCOPY test.sh /tests/\nRUN touch /checker"},
    ),
    "sudo": Task(
        "RUN useradd -m ann && useradd cy && echo 'ann ALL=(ALL) NOPASSWD: ALL' > /etc/sudoers.d/ann\n"
        "USER ann\nRUN sudo install -d -o cy /srv/cy",
        "[ $(stat -c %U /srv/cy/file) = cy ] && ping -c1 localhost",
        "sudo -u cy touch /srv/cy/file",
        needs_debian=True,
    ),
    "sshd": Task(
        "RUN useradd -m -p '*' ann && ssh-keygen -qN '' -f /root/key && install -d -o ann /home/ann/.ssh",
        "ssh -tt -i /root/key -o StrictHostKeyChecking=no -o BatchMode=yes ann@localhost 'tty && whoami' | grep ^ann",
        "install -o ann /root/key.pub /home/ann/.ssh/authorized_keys; service ssh start",
        needs_debian=True,
    ),
    "postgresql": Task(
        "RUN service postgresql start && su postgres -c 'createdb shop' && service postgresql stop\n"
        'ENTRYPOINT ["sh", "-c", "service postgresql start; exec \\"$@\\"", "-"]',
        "su postgres -c \"psql shop -Atc 'select n from answers'\" | grep -qx 42",
        "sudo -u postgres psql shop -c 'create table answers as select 42 as n'",
        needs_debian=True,
    ),
}


def write_tasks(folder, *, on_debian):
    """Returns the tasks that it wrote. The prompt of each is its name in brackets."""
    tasks = {name: task for name, task in TASKS.items() if on_debian or not task.needs_debian}
    for name, task in tasks.items():
        files = {
            "environment/Dockerfile": f"FROM {BASE}\nWORKDIR /app\n{task.dockerfile}\n",
            "instruction.md": f"<{name}>",
        }
        write_task(
            folder / name, grader=task.grader, solution=task.solution, settings=task.settings, files=files | task.files
        )
    return tasks


def audit_and_train(folder, settings, admin_key, capsys, *, on_debian):
    """In each group, a scripted model types the solution once and gives up once."""
    tasks = write_tasks(folder / "tasks", on_debian=on_debian)
    settings["env"]["exclude_file"] = folder / "unsound.txt"
    code = run_command("check", folder, settings, "--solutions")
    said = capsys.readouterr().out
    assert code == 0 and f"{len(tasks)} tasks score 1 with their" in said, said
    asked = collections.Counter()

    def reply(prompt, seed):
        if "<tool_response>" in prompt:
            return "Done."
        name = next(name for name in tasks if f"<{name}>" in prompt)
        asked[name] += 1
        return tool_call("bash", command=f"VALUE=42\n{tasks[name].solution}") if asked[name] == 1 else "I give up."

    with ScriptedServer(settings["model"], reply, admin_key=admin_key) as server:
        job = {"engine": {"urls": [server.url]}, "trainer": {"lr": 1e-3, **ANY_GAP}, "steps": 1}
        job |= {"rollout_batch_size": len(tasks), "n_samples_per_prompt": 2, "max_staleness": 0}
        assert run_command("train", folder, settings | job) == 0
    scores = sorted((sample.task, len(sample.turns), sample.reward) for sample in read_rollouts(folder / "run"))
    assert scores == [(name, turns, turns - 1) for name in sorted(tasks) for turns in (1, 2)]
    [step] = metrics(folder / "run")
    assert step["fate/trained"] == 2 * len(tasks) and step["train/grad_norm"] > 0
