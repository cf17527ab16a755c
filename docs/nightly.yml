# Copy this to .github/workflows/ in the repository that holds your engines.
name: TensorRT engines

on:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:

permissions:
  contents: read

concurrency: tensorrt-engines

jobs:
  check:
    runs-on: [self-hosted, linux] # Add the label of your GPU runners. They need version 2.327.1 or later.
    timeout-minutes: 150
    steps:
      - uses: actions/checkout@v7
        with:
          lfs: true
      - uses: actions/setup-python@v7
        with:
          python-version: "3.12"
      # requirements.txt pins the TensorRT that built the engines. Put in the path of your clone of trtcheck, or its
      # git URL. Never give its name alone, here or in that file: the package of that name on PyPI is unrelated.
      - run: pip install -r requirements.txt pytest-xdist "/path/to/trtcheck[cuda]"
      - run: trtcheck doctor

      - uses: actions/cache/restore@v6
        with:
          path: .trtcheck/examples
          key: trtcheck-examples-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: trtcheck-examples-

      # A cache is dropped after a week without a run. To keep the reports for good, sync this folder with a bucket.
      - uses: actions/cache/restore@v6
        with:
          path: reports
          key: trtcheck-reports-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: trtcheck-reports-

      - name: Check the engines, one worker for each GPU
        run: >-
          pytest --engine-dir=engines -m trtcheck --trt-strict --trt-time-budget=7200
          --trt-report=report --junitxml=report/junit.xml -o junit_family=xunit1
          -n "$(nvidia-smi --list-gpus | wc -l)"

      # The plain cache action saves only after a green job, and it is the red ones that have examples.
      - uses: actions/cache/save@v6
        if: always()
        with:
          path: .trtcheck/examples
          key: trtcheck-examples-${{ github.run_id }}-${{ github.run_attempt }}
      - if: always()
        run: if [ -f report/summary.md ]; then cat report/summary.md >> "$GITHUB_STEP_SUMMARY"; fi
      - name: Keep the report, and make the history
        if: always() && hashFiles('report/report.json') != ''
        run: |
          mkdir -p reports
          cp report/report.json "reports/$GITHUB_RUN_ID-$GITHUB_RUN_ATTEMPT.json"
          trtcheck history reports --html report/history.html
      - uses: actions/cache/save@v6
        if: always()
        with:
          path: reports
          key: trtcheck-reports-${{ github.run_id }}-${{ github.run_attempt }}
      - uses: actions/upload-artifact@v7
        if: always()
        with:
          name: trtcheck-report
          path: report
