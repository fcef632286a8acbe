# A GitHub Actions workflow that blocks a pull request which makes a model slower.
# Copy it to .github/workflows/, and put your own server in the place of the demo's.
# Both sides are measured on one runner, because runners differ by more than a regression does.
name: speed
on: pull_request

jobs:
  gate:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - name: Install loadgen
        run: pip install .
      - name: Start the server
        run: |
          loadgen demo --serve > server.log 2>&1 &
          echo $! > server.pid
          timeout 600 sh -c 'until grep -q "^Triton serves" server.log; do kill -0 "$(cat server.pid)" || exit; sleep 1; done'
          echo "SERVER=$(sed -n 's/.*HTTP at \([^,]*\),.*/\1/p' server.log)" >> "$GITHUB_ENV"
      # A base that misses its requirements (exit 1 or 4) must not block the change that mends it.
      - name: Measure the base
        run: loadgen --profile profiles/ci-gate.toml -u "$SERVER" -o base.json || [[ $? == [14] ]]
      # Here, load the pull request's model in the place of the base's.
      - name: Measure the change against it
        run: loadgen --profile profiles/ci-gate.toml -u "$SERVER" --baseline base.json -o gate.xml -o summary.md
      - name: Show the verdict and stop the server
        if: always()
        run: |
          if [ -f summary.md ]; then cat summary.md >> "$GITHUB_STEP_SUMMARY"; else cat server.log; fi
          kill "$(cat server.pid)"
