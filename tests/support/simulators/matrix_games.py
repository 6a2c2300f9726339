"""Two zero-sum matrix games with known mixed equilibria, as a simulator: `python matrix_games.py NAME`.

Each side makes one move, and the row player wins with the probability in the payoff matrix.
"""

import random
import sys

from turnlink.bridge import episodes

GAMES = {
    # The payoff matrix, the game value, and the equilibrium strategies of the row and column players.
    "penalty": ([[0.3, 0.9], [0.8, 0.4]], 0.6, [0.4, 0.6], [0.5, 0.5]),
    "rock": ([[0.5, 0.25, 1.0], [0.75, 0.5, 0.25], [0.0, 0.75, 0.5]], 0.5, [0.25, 0.5, 0.25], [0.25, 0.5, 0.25]),
}


def main(name):
    """Run the game `name`. "penalty" identifies the sides by team name, and "rock" by squad number."""
    payoffs = GAMES[name][0]
    uses_teams = name == "penalty"
    columns = {"team": ["kicker", "keeper"], "controlled": 1} if uses_teams else {"squad": [0, 1]}
    for episode in episodes(
        name=name,
        agents=list(columns),
        categories={"team": columns["team"]} if uses_teams else {},
        parameters={"move": {"choices": list(range(len(payoffs)))}},
        outcomes=["success", "ours", "theirs"],
    ):
        row_move, column_move = map(int, episode.decide(**columns)["move"])
        is_win = random.Random(episode.seed).random() < payoffs[row_move][column_move]
        episode.finish(success=is_win, ours=row_move, theirs=column_move)


if __name__ == "__main__":
    main(sys.argv[1])
