"""The worker's part in a fused group: each of its meetings becomes a round with the master."""

from __future__ import annotations

import asyncio
import dataclasses
from collections.abc import AsyncIterator, Callable, Mapping
from typing import Any

from dasktrain.protocol import wire
from dasktrain.protocol.runner_messages import (
    Ended,
    Listening,
    News,
    Regroup,
    RunTrial,
    SyncPoint,
)
from dasktrain.worker.downloads import Downloads, Unfit
from dasktrain.worker.gang_member import End, Stale
from dasktrain.worker.relaying import EXIT_SECONDS, ExamineGpus, Relay
from dasktrain.worker.runners import RunnerDied
from dasktrain.worker.trial_folders import TrialFolders


class GroupRelay(Relay):
    """What the runner's process prints outside any trial's turn goes to the logs of them all."""

    def __init__(self, *arguments: Any, must_make_way: Callable[[], bool]) -> None:
        super().__init__(*arguments)
        self._must_make_way = must_make_way
        self._token = self._assignment.token
        self._folders: dict[wire.TrialKey, TrialFolders] = {}
        self._leaving: list[TrialFolders] = []
        self._ending: asyncio.Task[wire.Lineup] | None = None
        """Sends the ends of trials whose places others have taken."""

    async def run(
        self, downloads: Downloads, examine_gpus: ExamineGpus, *, fresh_process: bool
    ) -> wire.Update:
        try:
            self._runner.send(await self._take_in(self._assignment, downloads))
            failure = await self._until_end(downloads)
            await self._finish_ending()
            await self._send_the_log()
            if self._is_asked_to_save and isinstance(failure, wire.Death):
                raise Stale  # no end is sent, so the loss is not counted against the trials
            if failure:
                own = (folders.own for folders in self._folders.values())
                failure = await self._examine_scratch(failure, *own)
                await examine_gpus(failure)
                await self._check_files(before_saving=True)
            return wire.Update(self._token, end=failure, is_shared=len(self._folders) > 1)
        except BaseException:
            await self._runner.kill()
            raise
        finally:
            if self._ending:  # only beside another error, which is the one to raise
                self._ending.cancel()
                await asyncio.gather(self._ending, return_exceptions=True)
            for folders in (*self._folders.values(), *self._leaving):
                await folders.remove()

    async def _take_in(self, assignment: wire.Assignment, downloads: Downloads) -> RunTrial:
        folders = self._folders[assignment.key] = TrialFolders(
            assignment, self._scratch, self._runner.log.mask
        )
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

    async def _hold(self, meeting: SyncPoint, downloads: Downloads) -> Regroup:
        """If new trials take all the places at once, the group need not wait for the disk."""
        await self._send_the_log()
        ends = {
            key: await self._examine_scratch(news.end, self._folders[key].own)
            for key, news in meeting.news.items()
            if news.end
        }
        takes_more = meeting.takes_more and not (self._is_asked_to_save or self._must_make_way())
        if ends:
            await self._finish_ending()
        lineup = await self._send(self._progress(meeting.news), takes_more, leaving=tuple(ends))
        self._leaving += [self._folders.pop(key) for key in ends]
        joining = lineup.joining
        if ends and len(joining) >= len(ends):
            self._ending = asyncio.create_task(self._end(ends, takes_more=False))
        elif ends:
            joining += (await self._end(ends, takes_more)).joining
        for key in self._folders.keys() - lineup.staying:
            # The runner does not touch the folder of a trial that it is told to drop.
            await self._folders.pop(key).remove()
        jobs = [await self._take_in(assignment, downloads) for assignment in joining]
        return Regroup(lineup.staying, lineup.pruned, tuple(jobs))

    async def _progress(self, news: Mapping[wire.TrialKey, News]) -> AsyncIterator[wire.Update]:
        for key, each in news.items():
            update = wire.Update(self._token, each.log, tuple(each.reports), trial=key)
            if each.checkpoint is not None:
                update = await self._with_files(update, self._folders[key])
            yield dataclasses.replace(update, checkpoint=each.checkpoint)

    async def _end(
        self, ends: Mapping[wire.TrialKey, wire.Outcome], takes_more: bool
    ) -> wire.Lineup:
        async def updates() -> AsyncIterator[wire.Update]:
            for (key, end), folders in zip(ends.items(), self._leaving, strict=True):
                update = wire.Update(self._token, end=end, trial=key)
                yield update if end.reason == "paused" else await self._with_files(update, folders)

        lineup = await self._send(updates(), takes_more)
        while self._leaving:
            await self._leaving.pop().remove()
        return lineup

    async def _finish_ending(self) -> None:
        if self._ending:
            await self._ending
        self._ending = None

    async def _with_files(self, update: wire.Update, folders: TrialFolders) -> wire.Update:
        blank = wire.Update(self._token, trial=update.trial)
        files = await folders.upload(
            lambda chunks: self._link.call(dataclasses.replace(blank, chunks=chunks))
        )
        return dataclasses.replace(update, **files)

    async def _send(
        self,
        updates: AsyncIterator[wire.Update],
        takes_more: bool,
        leaving: tuple[wire.TrialKey, ...] = (),
    ) -> wire.Lineup:
        """In as many rounds as keep each to about a chunk."""

        async def call(takes_more: bool, leaving: tuple[wire.TrialKey, ...]) -> wire.Lineup:
            await self._check_files(before_saving=any(each.manifest is not None for each in held))
            sent = tuple(map(self._with_environment, held))
            return await self._link.call(wire.Round(self._token, sent, takes_more, leaving))

        held: list[wire.Update] = []
        room = wire.CHUNK_BYTES
        async for update in updates:
            size = len(update.log) + sum(len(chunk.data) for chunk in update.chunks)
            if held and size > room:
                await call(False, ())
                held, room = [], wire.CHUNK_BYTES
            held.append(update)
            room -= size
        return await call(takes_more, leaving)

    async def _send_the_log(self) -> None:
        while log := self._runner.log.read():
            await self._link.call(wire.Update(self._token, log))
