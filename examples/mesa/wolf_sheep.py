"""Mesa's wolf-sheep model, unmodified.

The policy sets each animal's reproduction probability, to maximise the number of turns for which both species survive.
"""

from mesa.examples.advanced.wolf_sheep.agents import Sheep, Wolf
from mesa.examples.advanced.wolf_sheep.model import WolfSheep, WolfSheepScenario

from turnlink.bridge import episodes

MAX_TURNS = 80

for episode in episodes(
    name="wolf-sheep",
    world=["sheep", "wolves"],
    agents=["id", "is_wolf", "energy"],
    parameters={"p_reproduce": {"default": 0.05, "low": 0.001, "high": 0.5, "scale": "log"}},
    outcomes=["turns_together"],
    about=(
        "Sheep eat grass and wolves eat sheep on a 10 by 10 grid. An animal dies when it runs out of energy. "
        "A policy sets each animal's probability of reproducing."
    ),
    meanings={
        "sheep": "the number of living sheep",
        "wolves": "the number of living wolves",
        "id": "the animal's number",
        "is_wolf": {"meaning": "1 for a wolf and 0 for a sheep", "low": 0, "high": 1},
        "energy": "the animal's energy, which eating raises, a turn lowers by 1, and reproducing halves",
        "p_reproduce": "the probability that the animal reproduces in this turn",
        "turns_together": {"meaning": "how long both species survived", "unit": "turns", "low": 0, "high": MAX_TURNS},
    },
):
    scenario = WolfSheepScenario(
        width=10, height=10, initial_sheep=25, initial_wolves=5, grass_regrowth_time=10, rng=episode.seed
    )
    model = WolfSheep(scenario)
    sheep = model.agents_by_type[Sheep]  # Mesa updates these sets as animals are added and removed
    wolves = model.agents_by_type[Wolf]
    turn_count = 0
    while turn_count < MAX_TURNS and len(sheep) and len(wolves):
        animals = [*sheep, *wolves]
        parameters = episode.decide(
            sheep=len(sheep),
            wolves=len(wolves),
            id=[animal.unique_id for animal in animals],
            is_wolf=[isinstance(animal, Wolf) for animal in animals],
            energy=[animal.energy for animal in animals],
        )
        for animal, probability in zip(animals, parameters["p_reproduce"].tolist(), strict=True):
            animal.p_reproduce = probability
        model.run_for(1)
        turn_count += 1
    episode.finish(turns_together=turn_count)
