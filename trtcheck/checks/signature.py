"""signature: the engine's names, dtypes, ranks and fixed sizes agree with the ONNX."""

from trtcheck.checks.run import BaseCheck, CheckRun
from trtcheck.failures.failure import NO_INPUTS, VALUES, Failed
from trtcheck.judge.signatures import differences


class SignatureCheck(BaseCheck):
    name = "signature"
    needs_reference = gates_recording = True
    runs_reference = False

    def run(self, run: CheckRun) -> None:
        graph = run.session.reference_signature(run.profile.index)
        if not graph:
            run.skip("The reference runs no input that can be generated.")
        kind = "ONNX" if run.target.onnx else "reference"
        if lines := list(differences(run.profile, graph, run.settings, other=f"the {kind}")):
            headline = f"the engine and its {kind} disagree"
            raise Failed(
                headline, *lines, run.compared_files, "Was it built from that file?", causes=[VALUES, NO_INPUTS]
            )
