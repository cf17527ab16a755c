"""layers: each layer's own error, on the very inputs that it had, is within its tolerance."""

from trtcheck.checks.run import BaseCheck, CheckRun, Unchecked, no_inputs
from trtcheck.config.settings import Target
from trtcheck.core import ConfigError, command, files, nearby
from trtcheck.failures.failure import Failed
from trtcheck.report import layers as shown


class Layers(BaseCheck):
    name = "layers"
    needs_reference = gates_recording = True

    def applies_to(self, target: Target) -> bool:
        return target.settings.layers

    def run(self, run: CheckRun) -> None:
        from trtcheck import layers  # These import onnx, which pytest's own process is otherwise spared.
        from trtcheck.building.making import converted
        from trtcheck.building.recipe import recipe_of

        session, target = run.session, run.target
        if target.engine == target.reference:
            raise Unchecked("it is its own reference", f"Name the original as `onnx` under {target.where()}.")
        if run.setup.why_unusable and not run.settings.samples:
            raise no_inputs("no valid input can be generated", *run.setup.why_unusable)
        call = layers.telling_call(session, run.profile.index)
        if call.failed and call.verdict.findings[0].kind not in layers.OF_VALUES:
            raise run.history_failure(session.history)
        with files.temporary_folder() as scratch:
            try:
                recipe = converted(recipe_of(session), scratch)
            except ConfigError as error:
                advice = f"Name the file that has the engine's types as `build_from`, under {target.where()}."
                raise Unchecked("no twin of it can be built", error.summary.partition(" Install ")[0], advice) from None
            survey = layers.survey(session, recipe, [call.case], session.progress)

        run.result.inside = survey.comparisons
        run.result.notes += recipe.notes
        config = (
            [f"--config={nearby(target.config)}"]
            if target.config and target.config.parent != target.engine.parent
            else []
        )
        again = f"layers:  {command('trtcheck', 'layers', target.engine, *config, '--all')}"
        if not survey.is_of_the_engine:
            advice = f"Say how it was built, with `build_from` or `build.trtexec` under {target.where()}."
            raise Unchecked("its layers cannot be seen", survey.twin, advice, again)
        if comparison := survey.first_wrong:
            raise Failed(f"the layer of {comparison.wrong[0].label} is wrong", *shown.lines(comparison), again)
        for comparison in survey.comparisons:
            if not comparison.sees_inside:
                advice = f"To go without this check, set `layers = false` under {target.where()}."
                raise Unchecked("its layers cannot be seen", *shown.lines(comparison), advice)
        run.result.counts["ok"] = 1
