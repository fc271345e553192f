"""Agents with several conversations, as functions."""

import asyncio


def user(content):
    return {"role": "user", "content": content}


async def ask(client, history):
    """Adds the model's reply to `history`, and returns its text."""
    reply = (await client.chat.completions.create(model="m", messages=history)).choices[0].message
    history.append(reply.model_dump(exclude_none=True))
    return reply.content


async def compacting(client, messages, turns=9, every=3):
    """Each third reply is a summary, with which the history begins anew."""
    history = list(messages)
    for turn in range(1, turns + 1):
        said = await ask(client, history)
        history = [*history, user(f"After {turn}")] if turn % every else [user(f"So far: {said}")]


async def compacting_once(client, messages):
    await compacting(client, messages, turns=3, every=2)


async def delegating(client, messages):
    """Two helpers work at once between the first turn and the last."""

    async def helper(name):
        history = [{"role": "system", "content": "You help."}, user(f"Part {name}")]
        await ask(client, history)
        return await ask(client, [*history, user(f"More of {name}")])

    history = list(messages)
    await ask(client, history)
    found = await asyncio.gather(helper("A"), helper("B"))
    await ask(client, [*history, user(f"They say: {found}")])


async def watching(client, task):
    """It keeps only the newest of the screenshots, whose URLs are the words of its prompt."""
    history = []
    for url in task.prompt.split():
        history = [user("(an old screenshot)") if message["role"] == "user" else message for message in history]
        history.append(user([{"type": "image_url", "image_url": {"url": url}}]))
        await ask(client, history)
