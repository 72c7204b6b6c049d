"""Connects Gradio components and events to the page's `Session`.

An event only changes the session. A redraw then updates the components whose content has changed. Each component has
one writer, so responses cannot overtake each other, and a reload restores the page from the same code.

Events bypass Gradio's queue unless they report progress. That saves 50 ms, and a lost connection reloads the page
only while a queued event is running.
"""

import json
import shutil
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from itertools import zip_longest
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, get_type_hints

import gradio as gr
from pydantic import BaseModel, ValidationError

from covidapp.errors import CovidappError
from covidapp.ui.state.files import get_public_directory
from covidapp.ui.state.jobs import create_id
from covidapp.ui.state.session import Notice, Session
from covidapp.ui.state.store import SessionStore

# A redraw waits until a job is this old, so that a quick one never shows its progress.
QUICK_JOB_SECONDS = 0.4
EVENT_OPTIONS: dict[str, Any] = {"api_visibility": "private", "show_progress": "hidden", "queue": False}

Message = TypeVar("Message", bound=BaseModel)


class Binding(NamedTuple):
    component: Any
    render: Callable[[Session], Any]
    get_key: Callable[[Session], object] | None


class RedrawGroup:
    """Components that one event updates. The page holds their `checksums`, so a lost response is made up for."""

    def __init__(self) -> None:
        self.bindings: list[Binding] = []
        self.checksums = gr.Textbox(visible=False)

    @property
    def outputs(self) -> list[Any]:
        return [*(binding.component for binding in self.bindings), self.checksums]

    def is_stale(self, session: Session, key: str, page_checksums: str | None) -> bool:
        return self._compute_checksums(session, key) != (page_checksums or "").split()

    def render(self, session: Session, key: str, page_checksums: str | None) -> list[Any]:
        """Return the values of `outputs`, skipping those that the page already has."""
        checksums = self._compute_checksums(session, key)
        updates = [
            gr.skip() if checksum == page_checksum else binding.render(session)
            for binding, checksum, page_checksum in zip_longest(
                self.bindings, checksums, (page_checksums or "").split()
            )
            if binding
        ]
        return [*updates, " ".join(checksums)]

    def _compute_checksums(self, session: Session, key: str) -> list[str]:
        contents = ((binding.get_key or binding.render)(session) for binding in self.bindings)
        return [str(zlib.crc32(ascii((content, key, session.controls_revision)).encode())) for content in contents]


def build_script_call(module: str, call: str) -> str:
    """Return a JavaScript expression that imports `module`, such as "scripts/page.js", and calls its export."""
    url = json.dumps(f"gradio_api/file={_publish_scripts().as_posix()}/{module}")
    return f"import(new URL({url}, document.baseURI)).then((module) => module.{call})"


class Page:
    """Create it inside `gr.Blocks`, and call `add_redraw_event` after the last `bind`."""

    def __init__(self, store: SessionStore) -> None:
        self.store = store
        self._groups = [RedrawGroup()]
        self._current_group = self._groups[0]
        # A placeholder input, which `listen` replaces with the session key in the browser.
        self._key_input = gr.Textbox(visible=False)

    @contextmanager
    def create_group(self) -> Iterator[None]:
        """Give the components that are bound in this context an event of their own, which runs only if one changes.

        Gradio spends a millisecond on each output of an event, even a skipped one, and every action causes a redraw.
        """
        outer_group, self._current_group = self._current_group, RedrawGroup()
        self._groups.append(self._current_group)
        yield
        self._current_group = outer_group

    def bind(
        self, component: Any, render: Callable[[Session], Any], key: Callable[[Session], object] | None = None
    ) -> None:
        """Keep `component` up to date.

        Parameters
        ----------
        render
            Returns the component's value, or a `gr.update`.
        key
            If given, the component is updated when its result changes, instead of when that of `render` does.
        """
        self._current_group.bindings.append(Binding(component, render, key))

    def bind_visibility(self, component: Any, is_visible: Callable[[Session], object]) -> None:
        self.bind(component, lambda session: gr.update(visible=bool(is_visible(session))))

    def on(self, trigger: Any, action: Callable[..., None], *inputs: Any, is_passive: bool = False) -> None:
        """On the event `trigger`, call `action(session, *values of inputs)`, and redraw.

        A last parameter that is annotated with a subclass of `gr.EventData` gets the event's data. A `CovidappError`
        is shown as a notice. Unless `is_passive`, the action declines a pending confirmation.
        """
        hints = [hint for name, hint in get_type_hints(action).items() if name != "return"]
        event_type = hints[-1] if hints and isinstance(hints[-1], type) else object

        def handle_event(key: str, event: gr.EventData, *values: Any) -> None:
            session = self.store.get_session(key)
            if issubclass(event_type, gr.EventData):
                values = (*values, event)
            with session.lock:
                session.last_action_at = time.time()
                if not is_passive:
                    session.dismiss_confirmation()
                try:
                    action(session, *values)
                except CovidappError as error:
                    session.notices = [Notice(str(error), is_error=True)]
                    session.controls_revision += 1

        if issubclass(event_type, gr.EventData):
            handle_event.__annotations__["event"] = event_type
        self.redraw_after(self.listen(trigger, handle_event, inputs))

    def listen(
        self,
        trigger: Any,
        function: Callable[..., Any],
        inputs: Sequence[Any] = (),
        outputs: Sequence[Any] = (),
        **options: Any,
    ) -> Any:
        """Add a Gradio event that passes the session key before `inputs`. It waits for the page's pending edits."""
        wait_for_key = build_script_call("scripts/connection.js", "waitForKey()")
        # Gradio's script updates the progress state of every component that an event has ever shown progress on, by
        # default its outputs, at each later event. That takes a quarter of a second on this page.
        defaults = {"trigger_mode": "always_last", "show_progress_on": self._key_input, **EVENT_OPTIONS}
        return trigger(
            function,
            [self._key_input, *inputs],
            list(outputs),
            js=f"async (_, ...values) => [await {wait_for_key}, ...values]",
            **defaults | options,
        )

    def redraw_after(self, event: Any) -> None:
        event.then(js=f"() => {build_script_call('scripts/connection.js', 'requestRedraw()')}")

    def create_server_function(
        self, function: Callable[[Session, Message], Any], message_type: type[Message]
    ) -> Callable[[Any], Any]:
        """Adapt `function` for the `server_functions` of a `gr.HTML`, which `callServer` in connection.js calls."""

        def handle_call(payload: dict[str, Any]) -> dict[str, Any]:
            try:
                session, message = (
                    self.store.get_session(payload["key"]),
                    message_type.model_validate(payload["message"]),
                )
                return {"result": function(session, message)}
            except ValidationError:
                return {"error": "The server did not understand the request."}
            except CovidappError as error:
                return {"error": str(error)}

        handle_call.__name__ = function.__name__
        return handle_call

    def add_redraw_event(self, trigger: Any) -> None:
        """Redraw the main group on `trigger`, and then each other group that is out of date."""
        main_group, *other_groups = self._groups
        event_names = [f"redraw_{index}" for index in range(len(other_groups))]
        dispatcher = gr.HTML(
            html_template="",
            js_on_load=f"watch('value', () => props.value.indices.forEach((index) => trigger({event_names}[index])))",
            elem_id="dispatcher",
        )

        def redraw_page(key: str, main_checksums: str | None, *other_checksums: str | None) -> list[Any]:
            session = self.store.get_session(key)
            if (job := session.job) and not session.transfer:
                job.done_event.wait(job.started_at + QUICK_JOB_SECONDS - time.monotonic())
            with session.lock:
                stale_indices = [
                    index
                    for index, (group, checksums) in enumerate(zip(other_groups, other_checksums, strict=True))
                    if group.is_stale(session, key, checksums)
                ]
                return [*main_group.render(session, key, main_checksums), {"indices": stale_indices, "id": create_id()}]

        def redraw_group(key: str, checksums: str | None, *, group: RedrawGroup) -> list[Any]:
            session = self.store.get_session(key)
            with session.lock:
                return group.render(session, key, checksums)

        self.listen(
            trigger, redraw_page, [group.checksums for group in self._groups], [*main_group.outputs, dispatcher]
        )
        for name, group in zip(event_names, other_groups, strict=True):
            self.listen(getattr(dispatcher, name), partial(redraw_group, group=group), [group.checksums], group.outputs)


@cache
def _publish_scripts() -> Path:
    """Copy the JavaScript modules to where Gradio serves them, also when the app is mounted in another."""
    source, target = Path(__file__).parent, get_public_directory() / create_id()
    for path in source.glob("*/*.js"):
        (target / path.parent.name).mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, target / path.relative_to(source))
    return target
