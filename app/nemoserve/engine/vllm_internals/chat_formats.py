"""Writes a chat in an adapter's own format, on the routes whose bodies have no field for a template."""

from dataclasses import replace

from vllm.renderers import BaseRenderer, ChatParams, TokenizeParams

from nemoserve.engine.requests.generation import current_generation


def honour_chat_formats(renderer: BaseRenderer) -> None:
    """Every chat route of vLLM's ends in this one method."""
    render = renderer.render_chat_async

    async def render_in_format(
        conversations: object, chat_params: ChatParams, tok_params: TokenizeParams | None = None, **kwargs: object
    ) -> object:
        generation = current_generation.get()
        if generation and (chat_format := generation.chat_format):
            chat_params = replace(chat_params, chat_template=chat_format.template)
            if tok_params and chat_format.add_special_tokens is not None:
                tok_params = replace(tok_params, add_special_tokens=chat_format.add_special_tokens)
        return await render(conversations, chat_params, tok_params, **kwargs)

    renderer.render_chat_async = render_in_format
