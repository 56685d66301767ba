"""The worker's part in a fused group: each of its meetings becomes a round with the master."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

from dasktrain.protocol import wire
from dasktrain.protocol.runner_messages import (
    Ended,
    Listening,
    Meeting,
    News,
    Regroup,
    RunGroup,
    RunTrial,
)
from dasktrain.worker.downloads import Downloads, Unfit
from dasktrain.worker.relaying import EXIT_SECONDS, ExamineCards, Relay
from dasktrain.worker.runners import RunnerDied
from dasktrain.worker.teamwork import End, Stale
from dasktrain.worker.trial_folders import TrialFolders


class GroupRelay(Relay):
    """What the runner's process prints outside any trial's turn goes to the logs of them all."""

    def __init__(self, *arguments: Any, must_make_way: Callable[[], bool]) -> None:
        super().__init__(*arguments)
        self._must_make_way = must_make_way
        self._token = self._assignment.token
        self._folders: dict[wire.TrialKey, TrialFolders] = {}

    async def run(
        self, downloads: Downloads, examine_cards: ExamineCards, *, fresh_process: bool
    ) -> wire.Update:
        try:
            self._runner.send(RunGroup(await self._take_in(self._assignment, downloads)))
            failure = await self._until_end(downloads)
            await self._send_the_log()
            if self._is_asked_to_save and isinstance(failure, wire.Death):
                raise Stale  # no end is sent, so the loss is not counted against the trials
            if failure:
                await examine_cards(failure)
                await self._check_files(before_saving=True)
            return wire.Update(self._token, end=failure, is_shared=len(self._folders) > 1)
        except BaseException:
            await self._runner.kill()
            raise
        finally:
            for folders in self._folders.values():
                await folders.remove()

    async def _take_in(self, assignment: wire.Assignment, downloads: Downloads) -> RunTrial:
        folders = self._folders[assignment.key] = TrialFolders(assignment, self._scratch)
        await folders.fetch(downloads)
        return RunTrial(assignment, folders.own, folders.parent)

    async def _until_end(self, downloads: Downloads) -> End | None:
        """How the group has failed as a whole, if it has."""
        try:
            while not isinstance(message := await self._runner.receive(), Ended):
                if isinstance(message, Listening):
                    self._listener = message.pid
                else:
                    self._runner.send(await self._hold(message, downloads))
            if message.killed_by:
                await self._runner.kill()
                raise RunnerDied(-message.killed_by)
        except RunnerDied as died:
            self._listener = None
            return await self._death(died)
        self._listener, self._has_ended_here = None, True
        if message.node_fault:
            raise Unfit(message.node_fault)
        if message.spent:
            await self._runner.retire(EXIT_SECONDS)
        return message.outcome if message.outcome.error else None

    async def _hold(self, meeting: Meeting, downloads: Downloads) -> Regroup:
        await self._send_the_log()
        updates: list[wire.Update] = []
        room = wire.CHUNK_BYTES
        for key, news in meeting.news.items():
            for update in await self._updates_of(key, news):
                if (size := len(update.log) + sum(len(p.data) for p in update.pieces)) > room:
                    await self._send(updates, takes_more=False)
                    updates, room = [], wire.CHUNK_BYTES
                updates.append(update)
                room -= size
        takes_more = meeting.takes_more and not (self._is_asked_to_save or self._must_make_way())
        lineup = await self._send(updates, takes_more=takes_more)
        for key in self._folders.keys() - lineup.staying:
            # The runner does not touch the folder of a trial that it is told to drop.
            await self._folders.pop(key).remove()
        joining = [await self._take_in(assignment, downloads) for assignment in lineup.joining]
        return Regroup(lineup.staying, lineup.pruned, tuple(joining))

    async def _send(self, updates: list[wire.Update], *, takes_more: bool) -> wire.Lineup:
        await self._check_files(before_saving=any(each.listing is not None for each in updates))
        return await self._link.call(wire.Round(self._token, tuple(updates), takes_more))

    async def _updates_of(self, key: wire.TrialKey, news: News) -> list[wire.Update]:
        folders, blank = self._folders[key], wire.Update(self._token, trial=key)

        async def send_ahead(pieces: tuple[wire.Piece, ...]) -> None:
            await self._link.call(dataclasses.replace(blank, pieces=pieces))

        told = {"log": news.log, "reports": tuple(news.reports)}
        if news.checkpoint is not None:
            told |= {"checkpoint": news.checkpoint, **await folders.upload(send_ahead)}
        updates = [dataclasses.replace(blank, **told)]  # type: ignore[arg-type]
        if news.end:
            files = {} if news.end.paused else await folders.upload(send_ahead)
            end = self._with_unstored_code(news.end)
            updates.append(dataclasses.replace(blank, end=end, **files))
        return updates

    async def _send_the_log(self) -> None:
        while log := self._runner.log.read():
            await self._link.call(wire.Update(self._token, log))
