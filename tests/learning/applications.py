"""Layouts of real applications. Each takes a question and documents, and returns a body."""

import json

from tests.learning.prose import RULES, agent, bare, chat


def _each(docs, form, joiner="\n\n", first=1):
    return joiner.join(form.format(n=n, **doc) for n, doc in enumerate(docs, first))


def joined(question, docs):
    return chat(question, f"{RULES}\n\n{bare(docs)}")


def joined_result(question, docs):
    return agent(question, bare(docs))


def numbered(question, docs):
    return chat(f"Context:\n{_each(docs, '[{n}] {text}')}\n\nQuestion: {question}")


def smolagents(question, docs):
    found = _each(docs, "\n\n===== Document {n} =====\n{text}", "", first=0)
    return agent(question, f"\nRetrieved documents:\n{found}")


def python_list(question, docs):
    form = "Document(id={id!r}, metadata={{'source': {title!r}}}, page_content={text!r})"
    return chat(f"{RULES}\n[{_each(docs, form, ', ')}]\n\nQuestion: {question}\n", None)


def hub(question, docs):
    return chat(f"{RULES}\nQuestion: {question} \nContext: {bare(docs)} \nAnswer:", None)


def langchain4j(question, docs):
    return chat(f"{question}\n\nAnswer using the following information:\n{bare(docs)}")


def semantic_kernel(question, docs):
    form = "Name: {title}\nValue: {text}\nLink: https://example.com/{id}\n-----------------\n"
    tail = "Include citations to the relevant information."
    return chat(f"Please use this:\n{_each(docs, form, '')}\n{tail}\n\nQuestion: {question}")


def bedrock(question, docs):
    form = "<search_result>\n<content>\n{text}\n</content>\n<source>{n}</source>\n</search_result>"
    found = _each(docs, form, "\n")
    return chat(question, f"{RULES}\n<search_results>\n{found}\n</search_results>\nCite sources.")


def lobechat(question, docs):
    form = '<chunk fileId="{id}" fileName="{title}" similarity="{score}">{text}</chunk>'
    found = _each(docs, form, "\n")
    asked = f"<user_query>\n<raw_query>{question}</raw_query>\n</user_query>"
    return chat(f"{question}\n\n<retrieved_chunks>\n{found}\n</retrieved_chunks>\n{asked}")


def fastgpt(question, docs):
    rows = ({"id": d["id"], "sourceName": d["title"], "content": d["text"]} for d in docs)
    found = "\n------\n".join(json.dumps(row, indent=2, ensure_ascii=False) for row in rows)
    return chat(question, f"{RULES}\n<Cites>\n{found}\n</Cites>")


def cherry_studio(question, docs):
    rows = [
        {"id": n, "content": d["text"], "sourceUrl": d["title"], "type": "file"}
        for n, d in enumerate(docs, 1)
    ]
    found = f"```json\n{json.dumps(rows, indent=2, ensure_ascii=False)}\n```"
    return chat(f"{RULES}\n\n## My question is:\n\n{question}\n\n## Materials:\n\n{found}\n", None)


def brave(question, docs):
    form = "Title: {title}\nDescription: {text}\nURL: https://example.com/{id}"
    return agent(question, _each(docs, form))


def exa(question, docs):
    form = "Title: {title}\nAuthor: N/A\nURL: https://example.com/{id}\nText: {text}"
    return agent(question, _each(docs, form, "\n\n---\n\n"))


def crewai(question, docs):
    found = bare(docs, "\n")
    tail = "Begin! Give your best Final Answer.\n\nThought:"
    return chat(f"\nCurrent Task: {question}\n\nAdditional Information: {found}\n\n{tail}")


def autogen(question, docs):
    body = chat(question)
    found = _each(docs, "{n}. {text}", "\n")
    body["messages"].append({"role": "system", "content": f"\nRelevant memory:\n{found}\n"})
    return body


def bullets(question, docs):
    found = _each(docs, "- {text}", "\n")
    return chat(f"Facts:\n{found}\n\nQuestion: {question}")


def headings(question, docs):
    found = _each(docs, "### {title}\n{text}")
    return chat(f"Use these notes.\n\n{found}\n\nQuestion: {question}")


def footers(question, docs):
    found = _each(docs, "{text}\nSource: {title}")
    return chat(f"Use these notes.\n\n{found}\n\nQuestion: {question}")


def rules(question, docs):
    found = bare(docs, "\n\n---\n\n")
    return chat(f"Context:\n\n{found}\n\n---\n\nAnswer from the context above: {question}")


def chinese(question, docs):
    found = _each(docs, "【文档{n}】{title}\n{text}")
    return chat(f"已知信息\uff1a\n{found}\n\n问题\uff1a{question}", None)


def scored(question, docs):
    found = _each(docs, "[Source: {title}, score: {score}]\n{text}")
    return chat(question, f"{RULES}\n\n{found}\n\nBe brief.")


def crlf(question, docs):
    found = _each(docs, "Passage {n}:\r\n{text}", "\r\n\r\n")
    return chat(f"Read these.\r\n{found}\r\n\r\nQuestion: {question}")


def question_last(question, docs):
    return chat(f"{bare(docs)}\n\n{question}")


def numbered_question_last(question, docs):
    return chat(f"{_each(docs, '[{n}] {text}')}\n\n{question}")


LAYOUTS = [
    *(joined, joined_result, numbered, smolagents, python_list, hub, langchain4j, semantic_kernel),
    *(bedrock, lobechat, fastgpt, cherry_studio, brave, exa, crewai, autogen, bullets, headings),
    *(footers, rules, chinese, scored, crlf, question_last, numbered_question_last),
]
LABELS = {  # the rank that stands before a text
    "numbered": r"(?m)^\[(\w+)\] ",
    "numbered_question_last": r"(?m)^\[(\w+)\] ",
    "smolagents": r"Document (\w+) =",
    "cherry_studio": r'"id": ?"?(\d+)',
    "autogen": r"(?m)^(\d+)\. ",
    "chinese": r"【文档(\d+)】",
    "crlf": r"Passage (\d+):",
}
