# Lints and type-checks the helper scripts.
mapfile -t scripts < <(git ls-files '*.py')
[ "${#scripts[@]}" -gt 0 ] || exit 0

tools=target/python-lint
[ -x "$tools/bin/mypy" ] || { python3 -m venv "$tools" && "$tools/bin/pip" install --quiet ruff mypy; }
"$tools/bin/ruff" check --no-cache --line-length 100 "${scripts[@]}"
for script in "${scripts[@]}"; do
    # One at a time, since several share a name. What they import is installed only where they run.
    "$tools/bin/mypy" --cache-dir "$tools/cache" --disallow-untyped-defs --ignore-missing-imports "$script"
done
