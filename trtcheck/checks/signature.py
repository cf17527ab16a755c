"""signature: the engine's names, dtypes, ranks and fixed sizes agree with the ONNX."""

from trtcheck.execution.describing import reference_signature
from trtcheck.harness.kinds import PlainCheck
from trtcheck.harness.run import NO_INPUTS, VALUES, CheckRun, Failed
from trtcheck.judge.signatures import differences


class SignatureCheck(PlainCheck):
    name = "signature"
    needs_reference = gates_recording = True
    runs_reference = False

    def run(self, run: CheckRun) -> None:
        if not (graph := run.ask(reference_signature, run.profile.index)):
            run.skip("The reference runs no input that can be generated.")
        kind = "ONNX" if run.target.onnx else "reference"
        if lines := list(differences(run.profile, graph, run.target.settings, other=f"the {kind}")):
            run.yield_to_the_first(VALUES)
            run.yield_to_the_first(NO_INPUTS)
            headline = f"the engine and its {kind} disagree"
            raise Failed(headline, *lines, run.compared_files, "Was it built from that file?")
