"""docling's remote VLM pipeline converts a PDF."""

from docling.datamodel.base_models import InputFormat
from docling.datamodel.pipeline_options import VlmConvertOptions, VlmPipelineOptions
from docling.datamodel.vlm_engine_options import ApiVlmEngineOptions, VlmEngineType
from docling.document_converter import DocumentConverter, PdfFormatOption
from docling.pipeline.vlm_pipeline import VlmPipeline

from support.documents import pdf, text_at

MODEL = "ibm-granite/granite-docling-258M"
TABLE = [
    ["Fruit", "Crates", "Price"],
    ["Apples", "120", "3.50"],
    ["Pears", "85", "4.20"],
    ["Plums", "40", "5.10"],
]


def report():
    page = text_at(72, 700, 20, "Harvest Report", bold=True)
    page += text_at(
        72, 670, 11, "The orchard had a good year, and the table below lists what was sold."
    )
    for row, cells in enumerate(TABLE):
        for column, cell in enumerate(cells):
            x, y = 72 + 140 * column, 615 - 24 * row
            page += f"{x} {y} 140 24 re S\n" + text_at(x + 6, y + 8, 11, cell, bold=not row)
    return pdf(page, size=(612, 792))


def test_headings_and_tables_come_through(url, tmp_path):
    (path := tmp_path / "report.pdf").write_bytes(report())
    engine = ApiVlmEngineOptions(
        engine_type=VlmEngineType.API,
        url=f"{url}/v1/chat/completions",
        params={"model": MODEL, "max_tokens": 4096, "skip_special_tokens": False},
        timeout=1500,
    )
    vlm = VlmConvertOptions.from_preset("granite_docling", engine_options=engine)
    options = VlmPipelineOptions(vlm_options=vlm, enable_remote_services=True)
    converter = DocumentConverter(
        format_options={
            InputFormat.PDF: PdfFormatOption(pipeline_cls=VlmPipeline, pipeline_options=options)
        }
    )
    document = converter.convert(path).document
    assert "# Harvest Report" in document.export_to_markdown()
    [table] = document.tables
    assert [[cell.text for cell in row] for row in table.data.grid] == TABLE
