"""The Agents SDK, Anthropic's SDK, LangChain and LiteLLM."""

import asyncio
from typing import Literal

import agents
import anthropic
import litellm
import openai
import pydantic
import pytest
from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]

litellm.telemetry = False


def weather(city: Literal["Oslo", "Lima"]) -> str:
    """Gives a city's weather."""
    return f"It is raining in {city}."


class Capital(pydantic.BaseModel):
    city: Literal["Paris", "Rome"]


@pytest.mark.parametrize("streams", [False, True])
def test_the_agents_sdk_runs_a_tool_round_trip(url, streams):
    async def run():
        agents.set_default_openai_client(
            openai.AsyncOpenAI(base_url=f"{url}/v1"), use_for_tracing=False
        )
        # So small a model does not choose a tool by itself. The SDK reads a name up to its first
        # slash as a provider's.
        settings = agents.ModelSettings(tool_choice="weather", temperature=0, max_tokens=300)
        tools = [agents.function_tool(weather)]
        agent = agents.Agent(
            "helper",
            instructions="Be brief.",
            model=f"openai/{MODEL}",
            model_settings=settings,
            tools=tools,
        )
        if not streams:
            return await agents.Runner.run(agent, "What is the weather in Oslo?")
        result = agents.Runner.run_streamed(agent, "What is the weather in Oslo?")
        assert [event async for event in result.stream_events()]
        return result

    result = asyncio.run(run())
    assert [item.type for item in result.new_items][:2] == [
        "tool_call_item",
        "tool_call_output_item",
    ]
    assert result.new_items[1].output == "It is raining in Oslo."
    assert result.final_output


def test_anthropics_sdk(url):
    client, options = (
        anthropic.Anthropic(base_url=url, api_key="unused"),
        {"model": MODEL, "messages": QUESTION},
    )
    with client.messages.stream(max_tokens=20, extra_body={"temperature": 0}, **options) as stream:
        assert "Paris" in "".join(stream.text_stream)
        usage = stream.get_final_message().usage
    assert (
        client.messages.count_tokens(**options).input_tokens
        == usage.input_tokens + usage.cache_read_input_tokens
    )
    assert client.messages.parse(max_tokens=40, output_format=Capital, **options).parsed_output.city


@pytest.mark.parametrize("responses", [False, True])
def test_langchain(url, responses):
    model = ChatOpenAI(
        model=MODEL,
        base_url=f"{url}/v1",
        temperature=0,
        max_tokens=200,
        use_responses_api=responses,
    )
    assert "Paris" in "".join(chunk.text for chunk in model.stream(QUESTION))
    assert model.with_structured_output(Capital).invoke(QUESTION).city
    history = [HumanMessage("What is the weather in Oslo?")]
    history.append(model.bind_tools([tool(weather)], tool_choice="weather").invoke(history))
    history.append(tool(weather).invoke(history[-1].tool_calls[0]))
    assert "raining" in history[-1].content
    assert model.invoke(history).text


@pytest.mark.parametrize("provider", ["openai", "hosted_vllm", "anthropic"])
def test_litellm_answers_and_tells_an_overlong_prompt(url, provider):
    base = url if provider == "anthropic" else f"{url}/v1"
    options = {
        "model": f"{provider}/{MODEL}",
        "api_base": base,
        "api_key": "unused",
        "max_tokens": 20,
    }
    assert (
        "Paris"
        in litellm.completion(messages=QUESTION, temperature=0, **options)
        .choices[0]
        .message.content
    )
    with pytest.raises(litellm.ContextWindowExceededError):
        litellm.completion(messages=[{"role": "user", "content": "word " * 9000}], **options)
