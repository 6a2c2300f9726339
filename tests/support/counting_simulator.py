"""A simulator wrapper that counts episodes independently of the learner's own accounting."""


class CountingSimulator:
    """Delegates to `simulator`, and counts the episodes that it starts in `episode_count`."""

    def __init__(self, simulator):
        self._simulator = simulator
        self.episode_count = 0

    def __getattr__(self, name):
        return getattr(self._simulator, name)

    def step(self, request):
        if request.start:
            self.episode_count += len(request.start.episode)
        return self._simulator.step(request)
