FROM python:3.12-slim

COPY requirements.txt /app/
RUN pip install --no-cache-dir -r /app/requirements.txt && useradd --create-home --uid 1000 covidapp

WORKDIR /app
COPY app.py ./
COPY covidapp covidapp
COPY weights weights

USER covidapp
# --share writes .gradio/ into the working directory.
WORKDIR /home/covidapp
EXPOSE 7860
HEALTHCHECK --start-period=20s CMD ["python", "-c", "import urllib.request; urllib.request.urlopen('http://127.0.0.1:7860/', timeout=5)"]
ENTRYPOINT ["python", "/app/app.py", "--host", "0.0.0.0", "--port", "7860"]
