"""Displays frames in a window, and forwards key events to player brains."""

import os
from collections.abc import Iterable, Iterator, Sequence

from greenroom.brains.player import PlayerBrain
from greenroom.reporting.frames import Frame
from greenroom.utils.machine import may_have_display

os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
import pygame

TURN_BASED_FROM_SECONDS = 0.2
"""A game with frames this long waits for each of the player's moves."""


def is_window_available() -> bool:
    """Return whether a window can be opened on a real display."""
    if not may_have_display():
        return False
    try:
        pygame.display.init()
    except pygame.error:
        return False
    return pygame.display.get_driver() not in ("offscreen", "dummy")


def display_frames(
    frames: Iterable[Frame], title: str, players: Sequence[PlayerBrain], turn_based: bool
) -> Iterator[Frame]:
    """Display each frame and then yield it, until the window is closed or Escape is pressed.

    With players, the game holds its first frame until one of them presses a key.
    """
    screen, clock = None, pygame.time.Clock()
    try:
        for frame in frames:
            waits_for_key = bool(players) and (turn_based or screen is None)
            if screen is None:
                pygame.display.set_caption(title)
                screen = pygame.display.set_mode(frame.image.size)
            screen.blit(pygame.image.frombytes(frame.image.tobytes(), frame.image.size, "RGB"), (0, 0))
            pygame.display.flip()
            yield frame
            clock.tick(1 / frame.seconds)
            while (
                (is_open := _process_events(players))
                and waits_for_key
                and not any(player.has_pressed_keys for player in players)
            ):
                pygame.display.flip()
                clock.tick(60)
            if not is_open:
                return
    finally:
        pygame.display.quit()


def _process_events(players: Sequence[PlayerBrain]) -> bool:
    """Forward pending key events to `players`. Return whether the window stays open."""
    for event in pygame.event.get():
        if event.type == pygame.QUIT or (event.type == pygame.KEYDOWN and event.key == pygame.K_ESCAPE):
            return False
        if event.type in (pygame.KEYDOWN, pygame.KEYUP):
            for player in players:
                (player.press if event.type == pygame.KEYDOWN else player.release)(pygame.key.name(event.key))
    return True
