from ignite.engine import Events


def attach(run, every=50):
    @run.trainer.on(Events.ITERATION_COMPLETED(every=every))
    def report(engine):
        print(engine.state.iteration, float(engine.state.output["loss"]))
