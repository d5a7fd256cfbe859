"""The routes, and the limits on a request."""

import inspect
from typing import Annotated, Any

from fastapi import Depends, FastAPI, Query, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import BaseModel, ConfigDict, Field, FiniteFloat, StrictInt, StrictStr

import mfrec
from mfrec.serve.holder import Holder

MOST_BYTES = 1 << 20
MOST_ITEMS = 1000  # in a list, or in a history
Id = StrictStr | StrictInt
Top = Annotated[int, Field(ge=1, le=MOST_ITEMS)]


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid")


class Listing(Body):
    top: Top = 10
    candidates: list[Id] | None = None
    exclude: list[Id] | None = None
    min_ratings: int | None = None


class Recommend(Listing):
    user: Id | None = None
    history: Annotated[list[Id] | dict[str, FiniteFloat], Field(max_length=MOST_ITEMS)] | None = None
    include_seen: bool = False


class Similar(Listing):
    item: Id


class Predict(Body):
    users: list[Id]
    items: list[Id]
    times: list[FiniteFloat] | None = None


class Scored(BaseModel):
    item: str
    score: float


class Listed(BaseModel):
    items: list[Scored]
    cold: bool = Field(description="The user is unknown, and these are just popular items.")


class Predicted(BaseModel):
    predictions: list[float]


def _refusal(status: int, detail: str) -> JSONResponse:
    return JSONResponse({"detail": detail.encode(errors="backslashreplace").decode()}, status)


class _SizeLimit:
    """Reads the body first, as a client need not declare its length."""

    def __init__(self, app: Any) -> None:
        self.app = app

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        body, more = bytearray(), scope["type"] == "http"
        while more:
            message = await receive()
            body += message.get("body", b"")
            more = message.get("more_body", False)
            if len(body) > MOST_BYTES:
                return await _refusal(413, f"A request may have at most {MOST_BYTES:,} bytes.")(scope, receive, send)
        waiting = [{"type": "http.request", "body": bytes(body)}] if scope["type"] == "http" else []

        async def again() -> Any:
            return waiting.pop() if waiting else await receive()

        await self.app(scope, again, send)


async def _no_other_parameters(request: Request) -> None:
    """FastAPI would ignore them, and so list an item that the client meant to exclude."""
    known = inspect.signature(request.scope["endpoint"]).parameters.keys() - {"body"}
    for name in request.query_params.keys() - known:
        raise mfrec.InputError(f"This route takes no {name!r:.40} in its URL. Send it by POST, in a body of JSON.")


def _listed(found: mfrec.Recommendations) -> Listed:
    return Listed(items=[Scored(item=item, score=score) for item, score in found], cold=found.cold)


def make_app(holder: Holder) -> FastAPI:
    """The routes are plain functions, so FastAPI runs them on its threads."""
    app = FastAPI(title="mfrec", version=mfrec.__version__, dependencies=[Depends(_no_other_parameters)])
    app.add_middleware(_SizeLimit)

    @app.exception_handler(mfrec.InputError)
    @app.exception_handler(UnicodeError)
    def bad_input(_: Request, error: Exception) -> JSONResponse:
        return _refusal(400, str(error))

    @app.exception_handler(RequestValidationError)
    def bad_request(_: Request, error: RequestValidationError) -> JSONResponse:
        """FastAPI's own answer repeats the input, and fails on a NaN in it."""
        if isinstance(error.body, bytes):  # as from curl -d
            return _refusal(422, "The body must be JSON, with the header Content-Type: application/json.")
        return _refusal(422, "; ".join(f"{'.'.join(map(str, own['loc']))}: {own['msg']}" for own in error.errors()[:5]))

    @app.get("/health")
    def health() -> dict[str, Any]:
        (model, generation), problem = holder.current, holder.problem
        sizes = {"users": len(model.user_biases), "items": len(model.item_biases)}
        return {"status": "ok", "generation": generation, "problem": problem, **sizes}

    @app.post("/recommend")
    def recommend(body: Recommend) -> Listed:
        """The best unseen items for a user, or for a visitor with this history."""
        return _listed(holder.current.model.recommend(**dict(body)))

    @app.get("/recommend")
    def recommend_for(user: str, top: Annotated[Top, Query()] = 10) -> Listed:
        return recommend(Recommend(user=user, top=top))

    @app.post("/similar")
    def similar(body: Similar) -> Listed:
        """The items nearest to an item, by cosine."""
        return _listed(holder.current.model.similar(**dict(body)))

    @app.get("/similar")
    def similar_to(item: str, top: Annotated[Top, Query()] = 10) -> Listed:
        return similar(Similar(item=item, top=top))

    @app.post("/predict")
    def predict(body: Predict) -> Predicted:
        """One prediction for each user and the item at the same place."""
        return Predicted(predictions=holder.current.model.predict(body.users, body.items, body.times).tolist())

    @app.get("/predict")
    def predict_one(user: str, item: str) -> Predicted:
        return predict(Predict(users=[user], items=[item]))

    return app
