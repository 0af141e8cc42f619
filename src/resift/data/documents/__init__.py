"""A directory of Markdown, HTML, text and PDF files as a corpus."""
