"""Small PDF files, written operator by operator."""

SCANNED_PAGE = "100 0 0 100 72 500 cm BI /W 1 /H 1 /BPC 8 /CS /G /F /AHx ID 80> EI"
ENCRYPTION = (
    f"/Encrypt << /Filter /Standard /V 1 /R 2 /P -4 /O <{'ab' * 32}> /U <{'cd' * 32}> >> /ID [<00> <00>]"
)
"""Trailer entries that the empty password does not match."""


def make_page(*lines):
    """Each line is (font size, distance from the previous line, text)."""
    operators = (f"/F {size} Tf 0 {-distance} Td ({text}) Tj" for size, distance, text in lines)
    return f"BT 72 760 Td {' '.join(operators)} ET"


def make_pdf(*pages, title="", trailer=""):
    font = "<< /Font << /F << /Type /Font /Subtype /Type1 /BaseFont /Helvetica >> >> >>"
    references = " ".join(f"{4 + 2 * index} 0 R" for index in range(len(pages)))
    objects = [
        "<< /Type /Catalog /Pages 2 0 R >>",
        f"<< /Type /Pages /Kids [{references}] /Count {len(pages)} /MediaBox [0 0 612 792] >>",
        f"<< /Title ({title}) >>",
    ]
    for page in pages:
        objects.append(f"<< /Type /Page /Parent 2 0 R /Resources {font} /Contents {len(objects) + 2} 0 R >>")
        objects.append(f"<< /Length {len(page)} >>\nstream\n{page}\nendstream")
    content = "%PDF-1.4\n"
    table = f"xref\n0 {len(objects) + 1}\n0000000000 65535 f \n"
    for number, body in enumerate(objects, 1):
        table += f"{len(content):010} 00000 n \n"
        content += f"{number} 0 obj\n{body}\nendobj\n"
    dictionary = f"<< /Size {len(objects) + 1} /Root 1 0 R /Info 3 0 R {trailer} >>"
    return f"{content}{table}trailer\n{dictionary}\nstartxref\n{len(content)}\n%%EOF\n".encode("latin-1")
