"""Print what the model generates as it trains.

--handler "handlers/samples.py,prompt=The city of,every=200"
"""

from ignite.engine import Engine, Events

from ignite_lm import Run


def attach(run: Run, prompt: str = "", every: int = 100, temperature: float = 0.8) -> None:
    if not run.is_main:  # generating needs no other rank
        return
    prompt = prompt or ("The <mask> of the" if getattr(run.config, "mlm", False) else "The")

    @run.trainer.on(Events.ITERATION_COMPLETED(every=every))
    def sample(trainer: Engine) -> None:
        [text] = run.generate([prompt], temperature=temperature)
        print(f"step {trainer.state.iteration}: {text!r}", flush=True)
        run.log({"sample": text})
