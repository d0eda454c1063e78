"""`replay`: exemplars of old classes join each task (Ratcliff, Psychological Review 1990).

loss = CE
"""

from fecam_cli.training.learner import Learner


class Replay(Learner):
    epochs = 70
    milestones = (30 / 70, 50 / 70)
    KEEPS_EXEMPLARS = True
    NEEDS_PREVIOUS = False
    TAKES_DOMAINS = True


LEARNER = Replay
