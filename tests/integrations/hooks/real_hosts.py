"""Starts the real coding agents, each with an empty home, a bare environment and a made-up key."""

import json
import os
import socket
import subprocess
from pathlib import Path

PROGRAMS = Path(__file__).parents[3] / "build/agent-hosts/node_modules/.bin"
KEY = "made-up-key"


class RealHost:
    def __init__(self, folder, model_url):
        assert [name for _, name in socket.if_nameindex()] == ["lo"], "not in a bare namespace"
        self.home, self.project, self.url = folder / "home", folder / "project", model_url
        self.home.mkdir()
        self.project.mkdir()
        self.environment = {"HOME": str(self.home), "PATH": os.environ["PATH"], "SHELL": "/bin/sh"}
        self.prepare()

    def ask(self, prompt, *options):
        program, *arguments = self.command(prompt, options)
        return subprocess.run(
            [PROGRAMS / program, *arguments],
            cwd=self.project,
            env=self.environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=240,
        )

    def save(self, name, text):
        (self.home / name).parent.mkdir(exist_ok=True)
        (self.home / name).write_text(text)


class ClaudeCode(RealHost):
    def prepare(self):
        self.environment |= {
            "ANTHROPIC_BASE_URL": self.url,
            "ANTHROPIC_API_KEY": KEY,
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
            "SHELL": "/bin/bash",
        }

    def command(self, prompt, options):
        allowed = ["--permission-mode", "default", "--allowedTools", "Bash,Agent"]
        return ["claude", "-p", prompt, *allowed, *options]

    def shell(self, command):
        return "Bash", {"command": command}

    def sub_agent(self, task):
        asked = {"description": "Help", "subagent_type": "general-purpose"}
        return "Agent", {**asked, "prompt": task, "run_in_background": False}

    def fork(self, session):
        return "--resume", session, "--fork-session"


class Codex(RealHost):
    def prepare(self):
        self.environment["SCRIPTED_KEY"] = KEY
        self.save(
            ".codex/config.toml",
            f"""
            model = "scripted"
            model_provider = "scripted"
            sandbox_mode = "danger-full-access"
            features.plugins = false
            analytics.enabled = false
            [model_providers.scripted]
            name = "scripted"
            base_url = "{self.url}/v1"
            env_key = "SCRIPTED_KEY"
            [projects."{self.project}"]
            trust_level = "trusted"
            """,
        )

    def command(self, prompt, options):
        # Stands for the person who trusts the hook in /hooks.
        trusting = ["--skip-git-repo-check", "--dangerously-bypass-hook-trust"]
        return ["codex", "exec", *trusting, *options, prompt]

    def shell(self, command):
        return "exec_command", {"cmd": command, "login": False}

    def sub_agent(self, task):
        return "multi_agent_v1.spawn_agent", {"message": task}

    def fork(self, session):
        return "fork", session


class Gemini(RealHost):
    def prepare(self):
        self.environment |= {
            "GOOGLE_GEMINI_BASE_URL": self.url,
            "GEMINI_API_KEY": KEY,
            "GEMINI_CLI_TRUST_WORKSPACE": "true",
            "GEMINI_CLI_NO_RELAUNCH": "true",
        }
        settings = {
            "security": {"auth": {"selectedType": "gemini-api-key"}},
            "privacy": {"usageStatisticsEnabled": False},
        }
        self.save(".gemini/settings.json", json.dumps(settings))

    def command(self, prompt, options):
        return ["gemini", "-m", "gemini-2.5-flash", "--yolo", "-p", prompt, *options]

    def shell(self, command):
        return "run_shell_command", {"command": command}

    def sub_agent(self, task):
        return "invoke_agent", {"agent_name": "generalist", "prompt": task}

    fork = None


REAL_HOSTS = {"claude-code": ClaudeCode, "codex": Codex, "gemini": Gemini}
