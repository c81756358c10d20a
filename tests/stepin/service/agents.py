"""The real coding agents, each with an empty home, no inherited environment, no telemetry, and a mock model.

Each agent's own settings let it run `touch` and `ls`, but neither `mkdir` nor `cp`.
"""

import json
import os
import shutil
import subprocess
from pathlib import Path

PROMPT = "Fix the failing test."


class Agent:
    """Runs in `project`. A subclass gives the files of its home, its variables and its arguments."""

    def __init__(self, model, home, project):
        self.model, self.home, self.project = model, home, project
        for name, content in self.files().items():
            (home / name).parent.mkdir(parents=True, exist_ok=True)
            (home / name).write_text(content if isinstance(content, str) else json.dumps(content))

    def run(self, *turns, resume=False, arguments=None, **variables):
        """Run one session, in which the model proposes these turns, and return all that the agent printed."""
        self.model.turns = list(turns)
        folders = [str(Path(found).parent) for name in (self.program, "node") if (found := shutil.which(name))]
        variables |= {"HOME": str(self.home), "PATH": os.pathsep.join([*folders, os.defpath]), **self.variables()}
        line = [self.program, *(arguments or self.arguments(resume))]
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        done = subprocess.run(line, cwd=self.project, env=variables, text=True, timeout=180, check=False, **streams)
        assert (done.returncode, self.model.turns) == (0, []), done.stdout
        return done.stdout

    def made(self):
        """Return the names of what its calls have created."""
        return {each.name for each in self.project.iterdir() if not each.name.startswith(".")}


class ClaudeCode(Agent):
    name, program = "claude-code", "claude"

    def files(self):
        permissions = {"allow": ["Bash(touch *)", "Bash(ls *)"], "deny": ["Bash(mkdir *)"], "defaultMode": "default"}
        return {".claude/settings.json": {"permissions": permissions}}

    def variables(self):
        off = dict.fromkeys(("CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "DISABLE_TELEMETRY"), "1")
        return {"ANTHROPIC_BASE_URL": self.model.url, "ANTHROPIC_API_KEY": "unused", **off}

    def arguments(self, resume):
        return ["-p", PROMPT, *(["--continue"] if resume else [])]


class Codex(Agent):
    name = program = "codex"

    def files(self):
        config = f"""
            model = "gpt-5.5"
            model_provider = "loopback"
            model_providers.loopback = {{ name = "Loopback", base_url = "{self.model.url}", wire_api = "responses" }}
            sandbox_mode = "workspace-write"
            check_for_update_on_startup = false
            analytics.enabled = false
            feedback.enabled = false
            features.plugins = false
            projects."{self.project}".trust_level = "trusted"
        """
        rules = 'prefix_rule(pattern=["mkdir"], decision="forbidden")\nprefix_rule(pattern=["cp"], decision="prompt")'
        return {".codex/config.toml": config, ".codex/rules/default.rules": rules}

    def variables(self):
        return {}

    def arguments(self, resume):
        """The flag stands for the user's trusting the hooks, which they can do only at its prompt."""
        flags = ["--skip-git-repo-check", "--dangerously-bypass-hook-trust"]
        return ["exec", *flags, *(["resume", "--last"] if resume else []), PROMPT]


class Gemini(Agent):
    name = program = "gemini"

    def files(self):
        settings = {
            "general": {"enableAutoUpdate": False, "enableAutoUpdateNotification": False},
            "privacy": {"usageStatisticsEnabled": False},
            "security": {"auth": {"selectedType": "gemini-api-key"}},
            "telemetry": {"enabled": False},
            "tools": {"allowed": ["run_shell_command(touch)", "run_shell_command(ls)"], "useRipgrep": False},
        }
        return {".gemini/settings.json": settings, ".gemini/trustedFolders.json": {str(self.project): "TRUST_FOLDER"}}

    def variables(self):
        return {"GOOGLE_GEMINI_BASE_URL": self.model.url, "GEMINI_API_KEY": "unused"}

    def arguments(self, resume):
        return ["--model", "gemini-2.5-flash", "--prompt", PROMPT, *(["--resume", "latest"] if resume else [])]


AGENTS = {each.name: each for each in (ClaudeCode, Codex, Gemini)}
