"""What `--report` prints."""

from support.processes import hosted, install, python


def test_it_answers_a_users_questions_in_100_columns(tmp_path):
    files = {
        "causal_conv1d.py": "raise ImportError('undefined symbol: ' + 'x' * 200)",
        "flash_attn_interface.py": "def flash_attn_func(q, k, v, unheard_of=0): pass",
    }
    source = """
        import torch, flash_attn, flash_attn_interface, causal_conv1d
        q = torch.ones(1, 2, 1, 8).cuda()
        flash_attn.flash_attn_func(q, q, q)
        flash_attn.flash_attn_func(q.requires_grad_(), q, q)
    """
    stderr = hosted(source, "--report", env={"PYTHONPATH": install(tmp_path, files)}).stderr
    lines = stderr.partition("offroad report\n")[2].splitlines()
    assert max(map(len, lines)) <= 100 and len(lines) < 25
    sections = {}
    for line in lines:
        if not line.startswith(" "):
            heading = line
        sections[heading] = f"{sections.get(heading, '')} {' '.join(line.split())}"
    ran, replaced, slow, attention = sections.values()
    assert "attention native cpu 1" in ran and "attention portable cpu 1" in ran
    assert "flash_attn is not installed" in replaced and "asked for cuda, and got cpu" in replaced
    assert "portable" in slow and "gradient" in slow
    assert "causal_conv1d failed to import" in attention and "unheard_of" in attention


def test_on_windows_the_program_is_not_taken_for_a_child(tmp_path):
    """There `run` starts the program, maybe through a launcher, and waits. Its idle children stay silent."""
    (tmp_path / "main.py").write_text("import subprocess, sys; subprocess.run([sys.executable, '-c', ''])")
    source = """
        import os, sys, types
        from offroad.cli import run
        run.os = types.SimpleNamespace(**vars(os) | {"name": "nt"})
        sys.exit(run.main(["sh", "-c", '"$0" main.py; true', sys.executable], {"report": True}))
    """
    stderr = python(source, cwd=tmp_path).stderr
    assert stderr.count("offroad report") == 1 and "child" not in stderr
