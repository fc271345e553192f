"""The chat agent, with a metric of its own that needs the rollout's runtime."""

import verifiers.v1 as vf

from loops.agents.chat import ChatAgent, ChatConfig

__all__ = ["CountingAgent"]


class CountingAgent(ChatAgent, vf.Harness[ChatConfig]):
    @vf.metric
    async def counts(self, trace, runtime):
        return {"in_runtime": len(runtime.type) + len(trace.last_reply)}


async def answering(client, messages):
    """Its answer is not the model's last reply."""
    reply = await client.chat.completions.create(model="m", messages=messages)
    return reply.choices[0].message.content[::-1]
