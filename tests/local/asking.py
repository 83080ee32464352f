"""Shorthands for getting a whole answer from an `AsyncEngine`."""


async def text_from(engine, prompt, length=16, **options):
    """The answer's text, through `generate`."""
    return "".join([piece async for piece in engine.generate(prompt, length, **options)])


async def tokens_from(engine, prompt, length=16, **options):
    """The answer's token ids, through `add_request` and `get_response`."""
    return await tokens_of_request(engine, engine.add_request(prompt, length, **options))


async def tokens_of_request(engine, request_id):
    token_ids = []
    while True:
        response = await engine.get_response(request_id)
        token_ids += response.token_ids
        if response.finished:
            return token_ids
